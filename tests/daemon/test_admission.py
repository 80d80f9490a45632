"""The daemon's decisions about the proxy that need no process."""

import socket
from contextlib import ExitStack
from dataclasses import replace
from ipaddress import ip_address
from pathlib import Path

import pytest

from ds4ctl.build.store import Build
from ds4ctl.config.settings import Config, ProxySettings, ServerSettings
from ds4ctl.daemon.supervision import state_machine as m
from ds4ctl.daemon.supervision.proxying.admission import decide_admission
from ds4ctl.ds4.failures import Cause, Failure
from ds4ctl.ds4.source_features import Traits
from ds4ctl.home import Home
from ds4ctl.server.addresses import client_url, exposure_warning, on_free_private_port, open_address
from ds4ctl.server.launch import PRIVATE_PORTS, plan_launch, private_address
from tests.daemon.test_supervisor_states import BAD_FLAG, EXIT, RESTART, SERVE, SLEEP, START, STOP, after

OLD = Build("old", "old", "", "cpu", {}, None, Path("old"), 0, Traits())
HOME = Home(Path("/nowhere"))


def configured(enabled=True, key=None, **server):
    proxy = ProxySettings(enabled=enabled, api_key_file=key)
    return Config(ServerSettings(Path("/nowhere/model.gguf"), **server), proxy=proxy)


@pytest.mark.parametrize(
    ("inputs", "hold", "mode", "cause"),
    [
        (SERVE, None, "forward", ""),
        (SERVE, "draining", "hold", "draining"),
        ([START], None, "hold", "is starting"),
        ([*SERVE, RESTART], None, "hold", "is stopping"),
        ([*SERVE, EXIT, m.Launched(2), EXIT], None, "hold", "keeps crashing"),
        ([*SERVE, SLEEP], None, "hold", ""),
        ([*SERVE, SLEEP, EXIT], None, "sleeping", ""),
        ([*SERVE, STOP], "draining", "refuse", "is stopped"),
        ([START, m.Blocked(BAD_FLAG)], None, "refuse", "unknown option"),
        ([START, m.Blocked(BAD_FLAG)], "being verified", "hold", "being verified"),
        ([START, m.Blocked(Failure(Cause.LOCK_HELD, "it is held"))], None, "hold", "it is held"),
    ],
)
def test_admission(inputs, hold, mode, cause):
    admission = decide_admission(after(*inputs)[0], hold)
    assert admission.mode == mode
    assert cause in admission.cause and "ds4ctl" in admission.next_step


@pytest.mark.parametrize(
    "server", [{"host": "0.0.0.0", "port": 9}, {"args": ("--host", "0.0.0.0", "--port", "9")}]
)
def test_the_server_behind_the_proxy_is_private_however_the_address_is_set(server):
    launch = plan_launch(HOME, configured(**server), OLD)
    assert (launch.flags.host, launch.flags.port) == private_address(HOME)
    assert client_url(configured(**server), launch, HOME.state) == "http://127.0.0.1:9"


def test_the_server_takes_only_a_port_that_browsers_refuse(tmp_path):
    in_all_three_browsers = {2049, 3659, 4045, 6000, *range(6665, 6670)}
    planned, ports = plan_launch(Home(tmp_path), configured(), OLD), []
    with ExitStack() as others:
        while not isinstance(launch := on_free_private_port(planned), Failure):
            assert ip_address(launch.flags.host).is_loopback
            others.enter_context(socket.create_server((launch.flags.host, launch.flags.port)))
            ports.append(launch.flags.port)
    assert ports and set(ports) <= in_all_three_browsers
    assert launch.is_transient and str(PRIVATE_PORTS[0]) in launch.hint


def test_only_turning_the_proxy_on_or_off_needs_a_new_server():
    plain, proxied = (plan_launch(HOME, configured(enabled), OLD) for enabled in (False, True))
    assert proxied.differences(plain) == ["proxy.enabled"]
    # The default waits for the server's next start, and anything that the operator asks for does not.
    assert plain.differences(proxied) == []
    for asked in (
        replace(configured(), has_proxy_settings=True),
        configured(port=9),
        configured(key=Path("k")),
    ):
        assert plain.differences(plan_launch(HOME, asked, OLD)) == ["proxy.enabled"]
    moved = plan_launch(Home(Path("/elsewhere")), configured(host="0.0.0.0", port=9), OLD)
    assert proxied.differences(moved) == []


def test_a_worker_gets_no_proxy():
    assert not plan_launch(HOME, configured(args=("--role", "worker")), OLD).is_proxied


@pytest.mark.parametrize(
    ("config", "warning"),
    [
        (configured(), None),
        (configured(host="localhost"), None),
        (configured(host="0.0.0.0"), "without a key"),
        (configured(enabled=False, args=("--host", "192.0.2.1")), "without a key"),
        (configured(host="0.0.0.0", key=Path("key")), None),
        (configured(enabled=False, host="0.0.0.0", key=Path("key")), None),
        (configured(host="0.0.0.0", args=("--role", "worker")), None),
    ],
)
def test_an_open_host_is_a_warning(config, warning):
    said = exposure_warning(open_address(config))
    assert warning in said if warning else said is None
