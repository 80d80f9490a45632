"""Where clients connect and where the server listens, which differ when the proxy stands between them."""

from dataclasses import replace
from pathlib import Path

from ds4ctl.config.settings import Config
from ds4ctl.proxy.web_guard import is_loopback
from ds4ctl.server.launch import PRIVATE_PORTS, LaunchSpec, configured_flags, private_arguments
from ds4ctl.server.preflight import port_failure

Address = tuple[str, int]

_PORTS_TRIED = 100


def client_url(config: Config, running: LaunchSpec | None, cwd: Path) -> str | None:
    """The proxy follows the config at once, and a server without one keeps its address until it restarts."""
    return (running.flags if running and not running.is_proxied else configured_flags(config, cwd)).url


def public_address(config: Config) -> Address:
    flags = configured_flags(config, Path())
    return flags.host, flags.port


def on_free_private_port(launch: LaunchSpec) -> LaunchSpec:
    """Nobody chose the private port, so another program on it must not block the start."""
    if not launch.is_proxied:
        return launch
    first = PRIVATE_PORTS.index(launch.flags.port)
    ports = (PRIVATE_PORTS[(first + step) % len(PRIVATE_PORTS)] for step in range(_PORTS_TRIED))
    port = next((port for port in ports if not port_failure(launch.flags.host, port)), launch.flags.port)
    return replace(launch, settings={**launch.settings, "proxy.enabled": private_arguments(port)})


def exposure_warning(config: Config) -> str | None:
    """Who can use the server without a key, if that is more people than the operator may think."""
    flags, proxy = configured_flags(config, Path()), config.proxy
    turn_on = "run `ds4ctl config set proxy.enabled true`"
    if flags.is_worker or (proxy.enabled and proxy.api_key_file):
        return None
    if proxy.api_key_file:
        return f"No key is asked for, because only the proxy checks proxy.api_key_file. To use it, {turn_on}."
    if is_loopback(flags.host):
        return None
    remedy = "Set proxy.api_key_file" if proxy.enabled else f"Set proxy.api_key_file, and {turn_on}"
    return f"Anyone who can reach {flags.host} port {flags.port} can use the server without a key. {remedy}."
