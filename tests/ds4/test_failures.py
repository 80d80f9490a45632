import json

import pytest

from ds4ctl.ds4.failures import Cause, explain_exit
from tests.support.captures import DATA, STARTUPS
from tests.support.checkpoints import stamped

CAUSES = {
    "bad-value": Cause.BAD_FLAG,
    "missing-model": Cause.MISSING_MODEL,
    "not-a-model": Cause.BAD_MODEL,
    "truncated-model": Cause.BAD_MODEL,
    "no-gpu-backend": Cause.BAD_BUILD,
    "port-in-use": Cause.PORT_TAKEN,
    "lock-held": Cause.LOCK_HELD,
    "sighup": Cause.CRASH,
}


@pytest.mark.parametrize("folder", STARTUPS, ids=lambda folder: folder.name)
@pytest.mark.parametrize("name", CAUSES)
def test_real_failures(folder, name):
    [case] = [c for c in json.loads((folder / "expected.json").read_text())["cases"] if c["name"] == name]
    lines = (folder / case["stderr"]).read_text().splitlines()
    # An adopted server's exit code is not known.
    for code in (case["returncode"], None):
        failure = explain_exit(code, lines, case["reached_listening"])
        assert (failure.cause, failure.log[-1]) == (CAUSES[name], lines[-1])


def test_usage_text_does_not_bury_a_bad_flag():
    failure = explain_exit(2, ["ds4-server: unknown option: --nope", *["  --flag N"] * 150], False)
    assert (failure.cause, failure.log) == (Cause.BAD_FLAG, ("ds4-server: unknown option: --nope",))


def test_out_of_memory():
    lines = (DATA / "reports/startup-out-of-memory.log").read_text().splitlines()
    assert explain_exit(1, lines, False).cause == Cause.OUT_OF_MEMORY


def test_model_output_is_neither_a_cause_nor_shown():
    log = stamped("chat ctx=0..9:9 invalid tool call dsml_snippet: SECRET\nds4: SECRET out of memory")
    failure = explain_exit(-11, log.splitlines(), True)
    assert failure.reason == "the server was killed by SIGSEGV"
    assert "SECRET" not in repr(failure)


@pytest.mark.parametrize("line", [*(DATA / "late/logs/refusals.txt").read_text().splitlines(), "No, thanks."])
def test_a_refusal_is_shown_and_is_no_crash(line):
    failure = explain_exit(1, ["ds4: Metal device Apple M3", line, "ds4:   model map: 90 GiB", ""], False)
    assert (failure.reason, failure.is_crash) == (line.removeprefix("ds4: "), False)


@pytest.mark.parametrize(
    ("code", "line", "had_served"),
    [
        (1, "ds4: no", True),
        (-6, "ds4: no", False),
        (139, "ds4: no", False),
        (1, "ds4: memory: KV 1 GiB", False),
    ],
)
def test_other_exits_are_crashes(code, line, had_served):
    assert explain_exit(code, [line], had_served).cause == Cause.CRASH
