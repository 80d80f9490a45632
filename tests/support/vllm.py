"""A stand-in for a vLLM node: an event publisher with replay, and /tokenize. No model is involved."""

import asyncio
import hashlib
import json
import tempfile
import threading
import time
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import msgspec
import zmq

from ds4ctl.config.settings import NodeSettings


async def eventually(condition, what="the condition", timeout=30):
    """`until` for tests that share the event loop with what they wait for."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        await asyncio.sleep(0.005)
    return result


def tokenize(body):
    """One token for each byte of the prompt, or of the messages' contents."""
    text = body["prompt"] if "prompt" in body else "".join(turn["content"] for turn in body["messages"])
    return list(text.encode())


def block_hash(tokens, end, salt=""):
    """As in vLLM, the hash at an offset is the same in every group."""
    return int.from_bytes(hashlib.sha256(repr((salt, list(tokens[:end]))).encode()).digest()[:8], "big")


def stored(tokens, *, first=0, size=4, group=0, window=None, medium="GPU", only=None, salt="", **fields):
    """Stores the blocks from `first` on. `only` names the few whose hashes a sparse group lists."""
    count = len(tokens) // size
    return {
        "type": "BlockStored",
        "block_hashes": [block_hash(tokens, (n + 1) * size, salt) for n in only or range(first, count)],
        "parent_block_hash": block_hash(tokens, first * size, salt) if first else None,
        "token_ids": list(tokens[first * size : count * size]),
        "block_size": size,
        "medium": medium,
        "group_idx": group,
        "kv_cache_spec_kind": "sliding_window" if window else "full_attention",
        "kv_cache_spec_sliding_window": window,
    } | fields


def removed(tokens, blocks, *, size=4, group=None, medium="GPU"):
    hashes = [block_hash(tokens, (n + 1) * size) for n in blocks]
    return {"type": "BlockRemoved", "block_hashes": hashes, "medium": medium, "group_idx": group}


def payload(*events):
    return msgspec.msgpack.encode([time.time(), events, 0])


class _Tokenize(BaseHTTPRequestHandler):
    def do_POST(self):
        node = self.server.node
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        node.tokenized.append(body)
        node.answering.wait()
        tokens = tokenize(body)
        status, reply = node.reply or (200, json.dumps({"count": len(tokens), "tokens": tokens}).encode())
        self.send_response(status if self.path == "/tokenize" else 404)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_):
        pass


class StandInVllm:
    """Binds ipc endpoints unless given others. With `connects`, it dials the subscriber as vLLM can."""

    def __init__(self, *, events=None, replay=None, connects=False, kept=10_000):
        # Not tmp_path, which can be too long for a socket.
        self._folder = tempfile.TemporaryDirectory(prefix="kv")
        self.events = events or f"ipc://{self._folder.name}/events"
        self.replay = replay or f"ipc://{self._folder.name}/events-replay"
        self._connects, self._kept = connects, kept
        self.replay_requests, self.tokenized = [], []
        # Turns the replay's messages into those that are really sent.
        self.edit_replay = lambda messages: messages
        # A (status, body) to answer /tokenize with.
        self.reply = None
        self.answering = threading.Event()
        self.answering.set()
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Tokenize)
        self._http.node = self
        self._http.handle_error = lambda *_: None
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()
        self.start()

    def settings(self, **changes):
        fields = {"url": self.url, "vllm_events": self.events, "vllm_replay": self.replay}
        return NodeSettings(**fields | changes)

    def start(self, *earlier):
        """A new engine, which has already sent the `earlier` events, one in each batch."""
        self.sequence, self._buffer = 0, deque(maxlen=self._kept)
        for event in earlier:
            self.publish(event, lost=True)
        self._context = zmq.Context()
        self._context.linger = 0
        # XPUB is PUB that also tells when someone subscribes.
        self._live = self._context.socket(zmq.XPUB)
        self._live.sndhwm = 100_000
        (self._live.connect if self._connects else self._live.bind)(self.events)
        self.events = self._live.last_endpoint.decode()
        router = self._context.socket(zmq.ROUTER)
        router.bind(self.replay)
        self.replay = router.last_endpoint.decode()
        self._stopping = threading.Event()
        self._replayer = threading.Thread(target=self._serve_replay, args=(router,), daemon=True)
        self._replayer.start()

    def stop(self):
        self._stopping.set()
        self._replayer.join()
        self._context.destroy()

    def close(self):
        self.stop()
        self.answering.set()
        self._http.shutdown()
        self._http.server_close()
        self._folder.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def has_new_subscriber(self):
        return bool(self._live.poll(0)) and self._live.recv() == b"\x01"

    def publish(self, *events, lost=False, raw=None):
        """Sends one batch. One that is `lost` can only be had by replay."""
        frames = [b"", self.sequence.to_bytes(8, "big"), payload(*events) if raw is None else raw]
        self._buffer.append(frames)
        self.sequence += 1
        if not lost:
            self.send(frames)

    def send(self, frames):
        self._live.send_multipart(frames)

    def _serve_replay(self, router):
        while not self._stopping.is_set():
            if router.poll(10):
                client, *request = router.recv_multipart()
                self.replay_requests.append(request)
                wanted = [frames for frames in list(self._buffer) if frames[1] >= request[-1]]
                for frames in self.edit_replay([*wanted, [b"", b"\xff" * 8, b""]]):
                    router.send_multipart([client, *frames])
        router.close()
