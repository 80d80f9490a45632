"""What a command advises when no daemon answers."""

import pytest

from ds4ctl.control.client import call
from ds4ctl.control.messages import GetStatus
from ds4ctl.errors import NotRunning
from ds4ctl.home import Home

NODES = '[nodes.spark]\nssh = "spark"\n'


@pytest.mark.parametrize(
    ("config", "step"),
    [
        (NODES.encode(), "ds4ctl fleet"),
        (NODES.encode("utf-16"), "ds4ctl fleet"),
        (f'{NODES}[server]\nmodel = "a.gguf"\n'.encode(), "ds4ctl up"),
        (b"[nodes", "ds4ctl up"),
    ],
)
def test_the_next_step_fits_the_config(tmp_path, config, step):
    home = Home(config=tmp_path / "config.toml", state=tmp_path)
    home.config.write_bytes(config)
    with pytest.raises(NotRunning) as raised:
        call(home, GetStatus())
    assert step in raised.value.hint
