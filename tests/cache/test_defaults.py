import pytest

from ds4ctl.cache.defaults import better_schedule
from ds4ctl.ds4.families import all_families
from ds4ctl.ds4.flags import ServerFlags
from ds4ctl.ds4.save_schedule import SaveSchedule


@pytest.mark.parametrize("args", [(), ("--prefill-chunk", "1000")])
def test_a_prefill_saves_at_every_interval_whatever_the_model(args, tmp_path):
    for family in all_families():
        for variant in family.variants:
            schedule = SaveSchedule.of(ServerFlags.read(args, tmp_path), family, variant)
            better = better_schedule(schedule, 100_000)
            assert better.prefill_step == better.continued >= 12_288
