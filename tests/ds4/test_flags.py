from pathlib import Path

from ds4ctl.ds4.flags import ServerFlags
from ds4ctl.units import GIB


def read(command_line):
    return ServerFlags.read(command_line.split(), Path("/build"))


def test_missing_flags_take_the_servers_defaults():
    flags = read("")
    assert (flags.slots, flags.cold_max, flags.continued) == (1, 30_000, 10_000)
    assert (flags.layers, flags.streams_from_ssd, flags.expert_cache_bytes) == (None, False, None)


def test_the_last_occurrence_of_a_flag_counts():
    assert read("--batched-session 2 --batched-session 3").slots == 3


def test_zero_turns_a_checkpoint_kind_off_but_leaves_one_slot():
    flags = read("--kv-cache-cold-max-tokens 0 --kv-cache-continued-interval-tokens 0 --batched-session 0")
    assert (flags.cold_max, flags.continued, flags.slots) == (0, 0, 1)


def test_the_expert_cache_has_a_size_only_when_given_in_gigabytes():
    assert read("--ssd-streaming-cache-experts 32GB").expert_cache_bytes == 32 * GIB
    assert read("--ssd-streaming-cache-experts 4000").expert_cache_bytes is None
