"""A small chat client, and the agent-like traffic that the demo sends with it."""

import http.client
import json
import random
import threading
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

# With these, `run_traffic` causes live hits, disk hits, evictions and an overshoot within seconds.
DEMO_ERA = "decay"
DEMO_BUDGET_MIB = 1024
DEMO_GUARD_SECONDS = 5
DEMO_CTX = 100_000
DEMO_ENV = {"DS4_SIM_PREFILL_TPS": "12000", "DS4_SIM_DECODE_TPS": "100"}

_AGENTS = ("coder", "reviewer")
_CONVERSATIONS_EACH = 2
_REPLY_TOKENS = (30, 120)
_SYSTEM_TOKENS = 2100
_TASK_TOKENS = 2500
_TITLE_TOKENS = 600
_VISITS = (10, 20)
_TOOL_CALL_SHARE = 0.4
_LONG_JOBS = 3
_LONG_JOB_TOKENS = 10_000
_WORDS = ("build", "cache", "class", "error", "index", "parse", "patch", "query", "return", "test", "value")
# A conversation opens with one of these, so that the dashboard has a first line to show.
_TASKS = (
    "Fix the failing parser test.",
    "Add paging to the search results.",
    "Why is the index built twice?",
    "Review the patch for the cache.",
    "Move the queries into one module.",
)


class ChatFailed(OSError):
    """The server refused the request, failed it, or went away during it."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Reply:
    text: str
    finish: str
    prompt_tokens: int
    cached_tokens: int | None
    """None from a server that does not report it."""
    completion_tokens: int


def chat(
    url: str,
    messages: Sequence[Mapping[str, Any]],
    max_tokens: int | None = None,
    stream: bool = False,
    timeout: float = 60,
    client: str | None = None,
) -> Reply:
    """One chat completion from the server at `url`, such as http://127.0.0.1:8000. Fails with OSError."""
    body: dict[str, Any] = {"model": "deepseek-chat", "messages": messages}
    if max_tokens is not None:
        body["max_tokens"] = max_tokens
    if stream:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    try:
        with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=timeout)) as connection:
            headers = {"Content-Type": "application/json"}
            if client:
                headers["User-Agent"] = client
            connection.request("POST", "/v1/chat/completions", json.dumps(body).encode(), headers)
            with connection.getresponse() as response:
                status, answer = response.status, response.read()
        if status != 200:
            raise ChatFailed(f"HTTP {status}: {answer.decode(errors='replace').strip()}", status)
        events = (line[5:] for line in answer.splitlines() if line.startswith(b"data: {"))
        return _assemble(map(json.loads, events if stream else [answer]))
    except (http.client.HTTPException, ValueError) as error:
        raise ChatFailed(f"no whole reply: {error}") from error


def _assemble(documents: Iterable[dict[str, Any]]) -> Reply:
    text, finish, usage = "", None, None
    for document in documents:
        usage = document.get("usage") or usage
        for choice in document.get("choices", []):
            text += choice.get("message", choice.get("delta", {})).get("content") or ""
            finish = choice.get("finish_reason") or finish
    if not usage or not finish or finish == "error":
        raise ChatFailed("the reply broke off")
    cached = usage.get("prompt_tokens_details", {}).get("cached_tokens")
    return Reply(text, finish, usage["prompt_tokens"], cached, usage["completion_tokens"])


class Conversation:
    """Sends the whole history with each turn, replies included, as a real client does."""

    def __init__(self, url: str, system: str = "", client: str | None = None) -> None:
        self.url, self.client = url, client
        self.messages = [{"role": "system", "content": system}] if system else []

    def say(
        self, text: str, max_tokens: int | None = None, stream: bool = False, role: str = "user"
    ) -> Reply:
        """A turn that fails leaves the history as it was."""
        turn = {"role": role, "content": text}
        reply = chat(self.url, [*self.messages, turn], max_tokens, stream, client=self.client)
        self.messages += [turn, {"role": "assistant", "content": reply.text}]
        return reply


def filler(tokens: int, seed: int | str = 0) -> str:
    """Text of exactly `tokens` tokens to the simulated server. Other seeds give other text."""
    return " ".join(random.Random(seed).choices(_WORDS, k=tokens))[: 4 * tokens]


class _Agent:
    """A client that sends one turn at a time, and sends it again until it is answered or `stop` is set."""

    def __init__(self, url: str, name: str, stop: threading.Event, seed: int) -> None:
        self._url, self._name, self._stop = url, name, stop
        self._chance = random.Random(f"{name} {seed}")
        self._system = filler(_SYSTEM_TOKENS, f"system {seed}")

    def say(self, talk: Conversation, tokens: int, reply: int | None = None, role: str = "user") -> None:
        task = f"{self._chance.choice(_TASKS)}\n" if len(talk.messages) <= 1 else ""
        text = task + filler(tokens, self._chance.getrandbits(64))[len(task) :]
        while not self._stop.is_set():
            try:
                talk.say(text, reply, stream=True, role=role)
                return
            except OSError:
                self._stop.wait(0.2)

    def ask_once(self, tokens: int) -> None:
        self.say(Conversation(self._url, client=self._name), tokens)

    def begin(self) -> Conversation:
        talk = Conversation(self._url, self._system, self._name)
        self.say(talk, _TASK_TOKENS)
        return talk

    def work(self, *begun: Conversation) -> None:
        """Goes round its conversations, and begins a new one whenever one is over."""
        chance = self._chance
        waiting = deque((talk, chance.randint(*_VISITS)) for talk in begun)
        while not self._stop.is_set():
            if len(waiting) < _CONVERSATIONS_EACH:
                waiting.append((self.begin(), chance.randint(*_VISITS)))
                # Coding agents ask for a title on the side.
                self.ask_once(_TITLE_TOKENS)
            talk, visits = waiting.popleft()
            self.say(talk, chance.randint(20, 80), chance.randint(*_REPLY_TOKENS))
            if chance.random() < _TOOL_CALL_SHARE:
                self.say(talk, chance.randint(100, 400), role="tool")
            if visits > 1:
                waiting.append((talk, visits - 1))
            self._stop.wait(chance.uniform(0.1, 0.5))


def run_traffic(url: str, stop: threading.Event, seed: int = 0) -> None:
    """Long one-off jobs fill the cache. Then two coding agents compete for the server, until `stop`."""
    first, second, jobs = (_Agent(url, name, stop, seed) for name in (*_AGENTS, "long-job"))
    # A hit comes first, while there is room for it, so that a slow machine still shows one in time.
    talk = first.begin()
    jobs.ask_once(_LONG_JOB_TOKENS)
    first.say(talk, 100)
    for _ in range(_LONG_JOBS - 1):
        jobs.ask_once(_LONG_JOB_TOKENS)
    beside = threading.Thread(target=second.work, daemon=True)
    beside.start()
    first.work(talk)
    beside.join()
