"""What `doctor` says of the proxy and the key."""

import shlex
from pathlib import Path

from ds4ctl.config.settings import Config
from ds4ctl.errors import BadInput
from ds4ctl.proxy.keys import read_key
from ds4ctl.server.addresses import exposure_warning, public_address
from ds4ctl.server.launch import configured_flags, uses_proxy
from ds4ctl.server.preflight import Check, port_failure
from ds4ctl.server.process import ServerProcess
from ds4ctl.server.state_file import SavedState

_OFF = (
    "off, so web pages can use the node, and clients lose their turn during a restart or an update. "
    "`ds4ctl config unset proxy.enabled` turns it on."
)
_NOT_YET = "not in front of the running server, so web pages can use it. `ds4ctl restart` puts it there."
_KEY_UNCHECKED = "the running server has no proxy in front of it, so it answers without the key"


def proxy_checks(config: Config, saved: SavedState) -> list[Check]:
    """They tell of what runs, and of the config only where nothing does."""
    if configured_flags(config, Path()).is_worker:
        return []
    running = saved.launch if saved.run and ServerProcess.find(saved.run.identity) else None
    bare = running.flags if running and not running.is_proxied else None
    checks = [Check("proxy", True, _OFF)]
    if uses_proxy(config):
        state = _NOT_YET if bare else "on, so requests wait for the server"
        checks = [_port_check(config, saved), Check("proxy", True, state, warning=bool(bare))]
    if path := config.proxy.api_key_file:
        if bare:
            return [*checks, Check("key", False, _KEY_UNCHECKED, "Run `ds4ctl up`, which restarts it.")]
        try:
            read_key(path)
            checks.append(_shared_key_check(path) or Check("key", True, f"requests need the key in {path}"))
        except BadInput as error:
            checks.append(Check("key", False, error.message, error.hint))
    elif warning := exposure_warning((bare.host, bare.port) if bare else public_address(config)):
        checks.append(Check("key", True, warning, warning=True))
    return checks


def _shared_key_check(path: Path) -> Check | None:
    """The key file is the operator's own, so ds4ctl does not change its mode."""
    if not path.stat().st_mode & 0o066:
        return None
    remedy = f"Run `chmod 600 {shlex.quote(str(path))}`."
    return Check("key", True, f"other users can read or change the key in {path}. {remedy}", warning=True)


def _own_ports(saved: SavedState) -> set[int]:
    """The ports that this node's running proxy and server hold."""
    proxy, ports = saved.proxy, set()
    if proxy.current and proxy.address and ServerProcess.find(proxy.current):
        ports.add(proxy.address[1])
    if saved.run and saved.launch and ServerProcess.find(saved.run.identity):
        ports.add(saved.launch.flags.port)
    return ports


def _port_check(config: Config, saved: SavedState) -> Check:
    host, port = public_address(config)
    if failure := port_failure(host, port, only_address=port in _own_ports(saved)):
        return Check("port", False, failure.reason, failure.hint)
    return Check("port", True, f"no other program listens on port {port}")
