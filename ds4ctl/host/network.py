"""The addresses at which other machines may reach this one."""

import socket

import psutil

# Only containers and virtual machines on this host are behind these.
_INNER_NETWORKS = ("docker", "br-", "virbr", "podman", "cni", "lxdbr", "lxcbr", "vmnet", "bridge1")


def network_addresses() -> list[str]:
    """IPv4, as the server listens on. A link-local address comes last, since only a direct cable uses it."""
    is_up = {name: stats.isup for name, stats in psutil.net_if_stats().items()}
    found = [
        address.address
        for name, addresses in psutil.net_if_addrs().items()
        if is_up.get(name, True) and not name.startswith(_INNER_NETWORKS)
        for address in addresses
        if address.family == socket.AF_INET and not address.address.startswith("127.")
    ]
    return sorted(found, key=lambda address: address.startswith("169.254."))
