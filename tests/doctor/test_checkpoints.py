import random

from ds4ctl.api import events as ev
from ds4ctl.doctor.checkpoints import Checkpoints


def test_no_store_outlasts_its_file_when_some_files_went_unnamed():
    generator = random.Random(1)
    for _ in range(100):
        checkpoints, names = Checkpoints(), [f"{number}.kv" for number in range(6)]
        for name in names:
            file = generator.choice([name, None])
            checkpoints.on_store(ev.StoreEvent(time=0, file=file, tokens=5000, size=1, reason="evict"))
        generator.shuffle(names)
        for name in names:
            assert checkpoints.is_on_disk(5000)
            checkpoints.on_removal(ev.EvictionEvent(time=1, file=name, tokens=5000, size=1), False)
        assert checkpoints.is_on_disk(5000) is False
