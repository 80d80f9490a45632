import http.client
import json
import os
import random
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from ds4ctl.config.settings import NodeSettings
from ds4ctl.demo.repository import add_commit
from ds4ctl.demo.traffic import Conversation, chat, filler
from ds4ctl.errors import BadInput
from ds4ctl.routing.envelope import BUFFER_BYTES, read_envelope
from ds4ctl.routing.gateway import Server, describe_server, hook, render_config
from tests.support.gateway import HAPROXY, NO_HAPROXY, Cluster, haproxy, post
from tests.support.ports import free_port
from tests.support.waiting import until

pytestmark = pytest.mark.slow

needs_haproxy = pytest.mark.skipif(not HAPROXY, reason=NO_HAPROXY)
EXAMPLE = Path(__file__).parents[2] / "packaging/haproxy.cfg"


def example():
    servers = [
        Server("local", ("127.0.0.1", 8000), health=("127.0.0.1", 9184)),
        Server("spark", ("spark", 8000), health=("spark", 9184)),
    ]
    home = Path("/home/me/.local/state/ds4ctl")
    return render_config(("127.0.0.1", 8080), ("127.0.0.1", 9184), home / "gateway.lua", servers)


def test_the_example_is_current():
    assert EXAMPLE.read_text() == example()


@pytest.mark.parametrize(
    ("url", "listen", "health"),
    [
        ("http://spark:8000/v1", ("0.0.0.0", 9), ("spark", 9)),
        ("http://spark:8000", ("10.0.0.2", 9), ("10.0.0.2", 9)),
        ("http://spark:8000", ("127.0.0.1", 9), None),
        ("http://127.0.0.1:8001", ("0.0.0.0", 9), None),
        ("http://spark:8000", None, None),
    ],
)
def test_a_far_daemon_is_checked_only_where_it_can_be_reached(url, listen, health):
    assert describe_server("spark", NodeSettings(ssh="spark", url=url), None, listen).health == health


@pytest.mark.parametrize("url", [None, "http://spark/under/a/path", "http://spark:port", "http://a'b:1"])
def test_an_unusable_url_is_explained(url):
    with pytest.raises(BadInput, match=r"config set nodes\.spark\.url"):
        describe_server("spark", NodeSettings(ssh="spark", url=url), "http://127.0.0.1:8000", None)


def test_the_command_says_what_to_set(node):
    assert "config set metrics.listen" in node.run("gateway", expect=2).stderr
    node.set("metrics.listen", "127.0.0.1:9184")
    assert "--listen" in node.run("gateway", "--listen", "8080", expect=2).stderr
    assert "has port" in node.run("gateway", "--listen", f"0.0.0.0:{node.port}", expect=2).stderr


@needs_haproxy
def test_the_printed_config_is_valid_as_it_is(tmp_path):
    with Cluster(tmp_path / "it's a $folder #1") as cluster:
        node = cluster.local
        node.set("nodes.gpu.vllm_events", "tcp://127.0.0.1:5557")
        node.set("nodes.gpu.url", "http://[::1]:8000")
        node.set("nodes.tls.vllm_events", "tcp://127.0.0.1:5567")
        node.set("nodes.tls.url", "https://localhost")
        (tmp_path / "printed.cfg").write_text(node.run("gateway").stdout)
    check = subprocess.run([HAPROXY, "-c", "-f", tmp_path / "printed.cfg"], capture_output=True, text=True)
    assert check.returncode == 0, check.stderr
    assert "WARNING" not in check.stderr


class StandIn(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(self.server.status if self.path == "/health" else 200, b"")

    def do_POST(self):
        self.server.bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/stream":
            self.wfile.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\nfirst\n")
            self.server.go_on.wait()
            self.wfile.write(b"second\n")
        elif self.path != "/crash":
            self.answer(self.server.status, self.server.says)

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        with suppress(ConnectionError):  # HAProxy resets a health check once it has read the status.
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def stand_in(says, port=0):
    with ThreadingHTTPServer(("127.0.0.1", port), StandIn) as server:
        server.says, server.status, server.bodies, server.go_on = says, 200, [], threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.go_on.set()
            server.shutdown()


@pytest.fixture
def hold_seconds():
    return 900


@pytest.fixture
def rig(tmp_path, hold_seconds):
    """HAProxy's URL, and stand-ins for nodes a and b, their daemons, and a scorer that names b."""
    with ExitStack() as stack:
        says = {"a": b"a", "b": b"b", "daemon a": b"", "daemon b": b"", "scorer": b"b\n"}
        parts = {name: stack.enter_context(stand_in(text)) for name, text in says.items()}
        servers = [
            Server(n, parts[n].server_address, health=parts[f"daemon {n}"].server_address) for n in "ab"
        ]
        (tmp_path / "hook.lua").write_bytes(hook())
        port = free_port()
        config = render_config(
            ("127.0.0.1", port), parts["scorer"].server_address, tmp_path / "hook.lua", servers, hold_seconds
        )
        yield stack.enter_context(haproxy(tmp_path, config, port)), parts


def served_by(url):
    return {post(url, b"{}")[1] for _ in range(6)}


@needs_haproxy
@pytest.mark.parametrize("size", [0, 400_000, BUFFER_BYTES + 1_000_000])
def test_bodies_pass_byte_for_byte(rig, size):
    (url, parts), body = rig, random.Random(size).randbytes(size)
    assert post(url, body, "/v1/messages?beta=true") == (200, b"b")
    assert parts["b"].bodies == [body]
    path, length, connections, seen = read_envelope(parts["scorer"].bodies[0])
    assert (path, length, connections) == ("/v1/messages", size, {"a": 0, "b": 0})
    assert body.startswith(seen)
    assert min(size, BUFFER_BYTES // 2) <= len(seen) <= BUFFER_BYTES


@needs_haproxy
def test_a_reply_streams_and_counts_as_load(rig):
    url, parts = rig
    with closing(http.client.HTTPConnection(url.removeprefix("http://"), timeout=30)) as connection:
        connection.request("POST", "/stream", b"{}")
        reply = connection.getresponse()
        assert reply.readline() == b"first\n"
        post(url, b"{}")
        assert read_envelope(parts["scorer"].bodies[-1]).connections == {"a": 0, "b": 1}
        parts["b"].go_on.set()
        assert reply.read() == b"second\n"


@needs_haproxy
def test_a_request_that_began_is_not_sent_again(rig):
    url, parts = rig
    assert post(url, b"{}", "/crash")[0] == 502
    assert (parts["a"].bodies, parts["b"].bodies) == ([], [b"{}"])


@needs_haproxy
def test_a_node_that_has_just_gone_is_passed_over(rig):
    url, parts = rig
    parts["b"].shutdown()
    parts["b"].server_close()
    assert post(url, b"{}") == (200, b"a")


@needs_haproxy
def test_without_a_useful_scorer_requests_go_to_the_nodes_that_do_not_refuse(rig):
    url, parts = rig
    parts["scorer"].says = b"no-such-node\n"
    assert served_by(url) == {b"a", b"b"}
    for gone in ("scorer", "daemon a"):
        parts[gone].shutdown()
        parts[gone].server_close()
    parts["daemon b"].status = 503
    until(lambda: served_by(url) == {b"a"})
    parts["daemon b"].status = 200
    until(lambda: served_by(url) == {b"a", b"b"})


@needs_haproxy
@pytest.mark.slow
def test_with_no_fit_node_a_request_waits_unless_its_client_leaves(rig):
    url, parts = rig
    scorer = parts["scorer"]
    scorer.status = 503
    with ThreadPoolExecutor(1) as pool:
        with closing(http.client.HTTPConnection(url.removeprefix("http://"))) as leaving:
            leaving.request("POST", "/v1/messages", b"left")
            until(lambda: scorer.bodies)
            # To leave while the scorer is being asked would send the request to the fallback node.
            waiting = pool.submit(post, url, b"stayed")
            until(lambda: any(body.endswith(b"stayed") for body in scorer.bodies))
        until(lambda: sum(body.endswith(b"stayed") for body in scorer.bodies) > 1)
        scorer.status = 200
        assert waiting.result() == (200, b"b")
    assert (parts["a"].bodies, parts["b"].bodies) == ([], [b"stayed"])


@needs_haproxy
@pytest.mark.slow
def test_a_request_waits_for_a_last_node_that_has_just_gone(tmp_path):
    (tmp_path / "hook.lua").write_bytes(hook())
    port, node_port = free_port(), free_port()
    with stand_in(b"a\n") as scorer, ThreadPoolExecutor(1) as pool:
        servers = [Server("a", ("127.0.0.1", node_port))]
        config = render_config(("127.0.0.1", port), scorer.server_address, tmp_path / "hook.lua", servers)
        with haproxy(tmp_path, config, port) as url:
            with stand_in(b"before", node_port):
                assert post(url, b"{}") == (200, b"before")
            log = tmp_path / f"haproxy-{port}.log"
            seen = len(log.read_text())
            waiting = pool.submit(post, url, b"{}")
            until(lambda: "is DOWN" in log.read_text()[seen:])
            with stand_in(b"after", node_port):
                assert waiting.result() == (200, b"after")
    assert len(scorer.bodies) == 2


@needs_haproxy
@pytest.mark.parametrize("hold_seconds", [1])
def test_when_the_wait_runs_out_the_client_is_told_to_try_again(rig):
    url, parts = rig
    parts["scorer"].status = 503
    status, reply = post(url, b"{}")
    assert (status, json.loads(reply)["error"]["type"]) == (503, "overloaded_error")


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path, "far") as made:
        yield made


def says_healthy(listen):
    with closing(http.client.HTTPConnection(listen, timeout=30)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200


def new_conversations_go_to(cluster, url):
    before = cluster.requests()
    for seed in range(4):
        Conversation(url).say(filler(50, seed))
    return {name for name, count in cluster.requests().items() if count > before[name]}


@needs_haproxy
def test_conversations_spread_and_stay_and_outlive_the_scorer(cluster):
    cluster.up()
    cluster.until_healthy()
    with cluster.gateway() as url:
        talks = [Conversation(url) for _ in range(3)]
        replies = [talk.say(filler(1000, seed)) for seed, talk in enumerate(talks)]
        for number in (2, 0, 1, 1, 0, 2):
            last, replies[number] = replies[number], talks[number].say("Go on")
            assert replies[number].cached_tokens == last.prompt_tokens + last.completion_tokens
        assert sorted(cluster.requests().values()) == [3, 6]

        talk, cached = talks[0], replies[0].prompt_tokens + replies[0].completion_tokens
        long = {"model": "deepseek-chat", "messages": [*talk.messages, {"role": "user", "content": "Go on"}]}
        reply = json.loads(post(url, long | {"user": "x" * (BUFFER_BYTES + 1)})[1])
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == cached

        scorer = cluster.local.call("ping")
        os.kill(scorer, signal.SIGSTOP)
        assert chat(url, talk.messages[:1], stream=True).text
        cluster.local.kill(scorer)
        assert chat(url, talk.messages[:1], stream=True).text


@pytest.mark.soak
@needs_haproxy
def test_a_stalling_node_gets_no_traffic_before_it_is_restarted(cluster):
    far = cluster.nodes["far"]
    far.set("server.stall_seconds", 20)
    cluster.up()
    pid = far.server()["pid"]
    with cluster.gateway() as url:
        far.set_faults("hang")
        far.ask_in_background()
        until(lambda: cluster.health()["far"] is False)
        assert not says_healthy(cluster.listens["far"])
        assert far.server()["pid"] == pid
        assert new_conversations_go_to(cluster, url) == {"local"}


@pytest.mark.soak
@needs_haproxy
def test_a_node_that_waits_to_switch_is_drained(cluster):
    far = cluster.nodes["far"]
    cluster.up()
    with cluster.gateway() as url, ThreadPoolExecutor(1) as pool:
        far.set_faults("hold")
        held = far.ask_in_background()
        commit = add_commit(far.repo, "Improve")
        update = pool.submit(far.call, "change", command="update")
        try:
            until(lambda: cluster.health()["far"] is False)
            assert not says_healthy(cluster.listens["far"])
            assert new_conversations_go_to(cluster, url) == {"local"}
        finally:
            far.set_faults()
        assert held.result().text
        update.result()
        assert far.server()["commit"] == commit
        until(lambda: "far" in new_conversations_go_to(cluster, url))
