"""Where clients connect and where the server listens, which differ when the proxy stands between them."""

from dataclasses import replace
from pathlib import Path

from ds4ctl.config.settings import Config
from ds4ctl.ds4.failures import Failure
from ds4ctl.ds4.flags import ServerFlags
from ds4ctl.host.network import network_addresses
from ds4ctl.proxy.web_guard import is_loopback
from ds4ctl.server.launch import PRIVATE_PORTS, LaunchSpec, configured_flags, private_arguments
from ds4ctl.server.preflight import port_failure

Address = tuple[str, int]


def _public_flags(config: Config, running: LaunchSpec | None, cwd: Path) -> ServerFlags:
    """The proxy follows the config at once, and a server without one keeps its address until it restarts."""
    return running.flags if running and not running.is_proxied else configured_flags(config, cwd)


def client_url(config: Config, running: LaunchSpec | None, cwd: Path) -> str | None:
    return _public_flags(config, running, cwd).url


def network_urls(config: Config, running: LaunchSpec | None, cwd: Path) -> list[str]:
    """Where clients on other machines connect."""
    flags = _public_flags(config, running, cwd)
    if flags.is_worker or is_loopback(flags.host):
        return []
    hosts = network_addresses() if flags.host == "0.0.0.0" else [flags.host]
    return [f"http://{host}:{flags.port}" for host in hosts]


def public_address(config: Config) -> Address:
    flags = configured_flags(config, Path())
    return flags.host, flags.port


def on_free_private_port(launch: LaunchSpec) -> LaunchSpec | Failure:
    """Nobody chose the private port, so another program on it must not block the start."""
    if not launch.is_proxied:
        return launch
    host, preferred = launch.flags.host, launch.flags.port
    if not (failure := port_failure(host, preferred)):
        return launch
    if port := next((port for port in PRIVATE_PORTS if not port_failure(host, port)), None):
        return replace(launch, settings={**launch.settings, "proxy.enabled": private_arguments(host, port)})
    ports = ", ".join(map(str, PRIVATE_PORTS))
    return replace(failure, hint=f"The server starts once one of its private ports is free: {ports}.")


def open_address(config: Config) -> Address | None:
    """Where this config would take requests without a key."""
    if config.proxy.api_key_file or configured_flags(config, Path()).is_worker:
        return None
    return public_address(config)


def exposure_warning(open_at: Address | None) -> str | None:
    """Who can use the server without a key, if that is more people than the operator may think."""
    if not open_at or is_loopback(open_at[0]):
        return None
    host, port = open_at
    return (
        f"Anyone who can reach {host} port {port} can use the server without a key. Set proxy.api_key_file."
    )
