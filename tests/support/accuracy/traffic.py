"""A day with coding agents, drawn from a seed. It knows what each request lost, and why.

The sizes of openings and titles, the ways of compacting and the ways of breaking a prefix are those that
were recorded from the four clients. Nothing here reads the server's log or imports a detector.
Each request also passes through the proxy's code for conversations, for an analysis with the proxy on.
"""

import hashlib
import json
import random
from dataclasses import dataclass

from ds4ctl.proxy.conversations import Conversations
from ds4ctl.proxy.digests import digest_request
from ds4ctl.proxy.reading import read
from tests.support.accuracy.server import simulated_server

CTX, COLD_LIMIT = 100_000, 30_000
# The tokens of a first prompt, and of a title request.
CLIENTS = {"claude": (12_850, 775), "codex": (10_596, 3_883), "opencode": (7_180, 532), "pi": (1_465, 0)}
HABITS = (
    "timestamp",  # The system prompt holds the time, so it changes at every request.
    "late-system",  # Now and then a notice is sent as a system message, which the server moves to the front.
    "plan-mode",  # Now and then a tool's description changes.
    "dropped-reasoning",  # A reply is sent back without its first part.
    "pruning",  # Now and then an old tool result is replaced by a short note.
    "side-requests",  # A short request, such as a summary, goes between the steps.
    "two-agents",  # Two agents work at once.
    "timeouts",  # After a long prefill the client has given up, and sends the prompt again.
    "small-budget",
    "no-cache",
    "long-opening",  # Many tools make the first prompt longer than the cold limit.
    "stops",  # Now and then the user stops a reply, and sends a correction or the same prompt again.
)


@dataclass
class Truth:
    lost_tokens: int
    """What the request would not have prefilled with a client that only appends, and an endless cache."""
    causes: set[str]
    record: dict
    """The fields that the proxy adds to the request's event."""


@dataclass
class Day:
    habits: tuple[str, ...]
    prefill_speed: int
    lines: list[str]
    requests: list[Truth]


class Conversation:
    def __init__(self, client, system, question):
        self.client, self.was_stopped = client, False
        self.system, self.messages = system, [{"role": "user", "content": question}]
        self.length = 0
        """Of the last prompt and its reply."""
        self.text = self.prompt_text = b""


class Operator:
    def __init__(self, dice, server, habits, args, has_cache):
        self.dice, self.server, self.habits = dice, server, habits
        self.args, self.has_cache = args, has_cache
        self.truths, self._openings, self._in_memory = [], {}, None
        self._proxy = Conversations()

    def words(self, tokens):
        return self.dice.randbytes(2 * max(int(tokens), 1)).hex()

    def size(self, median, spread, most):
        return min(int(self.dice.lognormvariate(0, spread) * median) + 1, most)

    def _through_proxy(self, client, messages, reply, was_stopped):
        """The proxy's own code names the conversation and the change."""
        digest = digest_request(read("/v1/chat/completions", json.dumps({"messages": messages}).encode()))
        seen = self._proxy.identify(str(len(self.truths)), client, digest)
        seen.reply.add(reply)
        seen.is_open, seen.has_failed = False, was_stopped
        fields = ("request_id", "client", "conversation", "follows", "change", "opening")
        return {name: getattr(seen, name) for name in fields} | {"client_left": was_stopped}

    def send(self, talk, reply_tokens, cause=None, stop_after=None):
        """`cause` is why the client sends this, if that is not to go on with its work."""
        messages = [{"role": "system", "content": talk.system}, *talk.messages]
        stored = dict(self.server.stored) if "small-budget" in self.habits and self.has_cache else {}
        request = self.server.ask(messages, reply_tokens, stop_after)
        prompt, usage = request.prompt, request.usage
        reusable = min(talk.length or self._openings.get(talk.system, 0), usage.prompt)
        lost, causes = max(reusable - usage.cached, 0), set()
        if talk.was_stopped:
            causes.add("interrupted-turn")
            if not prompt.text.startswith(talk.prompt_text):
                causes.add("history-rewritten")
        elif cause:
            causes.add(cause)
        elif not prompt.text.startswith(talk.text):
            causes.add("history-rewritten")
        elif talk.length and self._in_memory is not talk:
            causes.add("slot-stealing")
        if evicted := self._evicted_tokens(stored, prompt, usage.cached):
            lost = max(lost, evicted - usage.cached)
            causes.add("early-eviction")
        if lost:
            causes |= self._causes_on_disk(talk, prompt, usage.cached)
            if len(causes) > 1:
                causes.discard("slot-stealing")  # A working disk cache would have made it cheap.
        record = self._through_proxy(talk.client, messages, request.reply, bool(stop_after))
        lost = lost if causes else 0
        self.truths.append(Truth(lost, causes | {"interrupted-turn"} if stop_after else causes, record))
        talk.was_stopped, talk.prompt_text = bool(stop_after), prompt.text
        self._openings[talk.system] = prompt.anchor()
        talk.length, talk.text = (
            usage.prompt + (0 if stop_after else usage.output),
            prompt.text + request.reply.encode(),
        )
        self._in_memory = talk
        self.server.clock.sleep(0.2 if cause == "context-full" else self.size(3, 1.2, 300))
        return request

    def _evicted_tokens(self, stored, prompt, cached):
        """The longest checkpoint that would have served the prompt better, had it been kept."""
        longer = sorted(((*sizes, name) for name, sizes in stored.items() if sizes[0] > cached), reverse=True)
        matches = (
            tokens
            for tokens, size, name in longer
            if size <= len(prompt.text) and hashlib.sha1(prompt.text[:size]).digest() == name
        )
        return next(matches, 0)

    def _causes_on_disk(self, talk, prompt, cached):
        if not self.has_cache:
            return {"no-disk-cache"}
        if talk.length and prompt.text.startswith(talk.text):
            return {"early-eviction"}  # Its checkpoint went at the very change of conversation.
        opening = prompt.anchor()
        is_same_opening = prompt.head(opening) == talk.text[: len(prompt.head(opening))]
        if cached < opening and opening > COLD_LIMIT and (is_same_opening or not talk.length):
            return {"cold-limit"}
        return set()

    def step(self, talk, client):
        """One request of an agent, and what the client does before its next."""
        dice, habits = self.dice, self.habits
        if "timestamp" in habits:
            at = self.timestamp_at * len(talk.system) // 100
            talk.system = talk.system[:at] + f"{int(self.server.clock.now):012}" + talk.system[at + 12 :]
        if "stops" in habits and dice.random() < 0.15:
            self.send(talk, 4000, stop_after=self.size(300, 1, 3000) + 50)
            if dice.random() < 0.6:
                talk.messages.append({"role": "user", "content": self.words(self.size(40, 1, 3000))})
        request = self.send(talk, self.size(180, 0.9, 2500))
        if "timeouts" in habits and request.usage.prompt - request.usage.cached > self.patience:
            request = self.send(talk, self.size(180, 0.9, 2500), "repeated-prompt")
        reply = request.reply[len(request.reply) // 2 :] if "dropped-reasoning" in habits else request.reply
        result = self.words(self.size(600, 1.3, 14_000))
        talk.messages += [{"role": "assistant", "content": reply}, {"role": "tool", "content": result}]
        if dice.random() < 0.15:
            talk.messages[-1] = {"role": "user", "content": self.words(self.size(40, 1, 3000))}
            self.server.clock.sleep(self.size(90, 1, 2400))
        if "late-system" in habits and dice.random() < 0.15:
            talk.messages.append({"role": "system", "content": self.words(self.size(80, 0.7, 600))})
        if "plan-mode" in habits and dice.random() < 0.12:
            at = len(talk.system) // 3
            talk.system = talk.system[:at] + self.words(30) + talk.system[at + 120 :]
        if "pruning" in habits and dice.random() < 0.25:
            old = [
                each for each in talk.messages[:-6] if each["role"] == "tool" and len(each["content"]) > 40
            ]
            for message in old[:2]:
                message["content"] = "[Old result cleared]"
        if "side-requests" in habits and dice.random() < 0.6:
            self.aside(client, self.size(700, 0.6, 4000))
        elif client != "pi" and dice.random() < 0.02:
            self.sub_agent(client)

    def aside(self, client, tokens):
        self.send(Conversation(client, self.title_prompt, self.words(tokens)), self.size(40, 0.8, 400))

    def sub_agent(self, client):
        talk = Conversation(client, self.sub_agent_prompt, self.words(self.size(300, 0.6, 2000)))
        for _ in range(self.dice.randint(2, 5)):
            reply = self.send(talk, self.size(150, 0.8, 1500)).reply
            result = self.words(self.size(1200, 1, 12_000))
            talk.messages += [{"role": "assistant", "content": reply}, {"role": "tool", "content": result}]

    def compact(self, talk, client):
        """The client has the history summed up, and starts again from the summary."""
        ask = {"role": "user", "content": self.words(300)}
        summing = talk
        if client != "claude":
            # Codex sends the history with no tools, and opencode with a system prompt of its own.
            summing = Conversation(client, self.words(2500 if client == "codex" else 300), "")
            summing.messages = talk.messages
        summing.messages = [*summing.messages, ask]
        return Conversation(
            client, talk.system, self.send(summing, self.size(1200, 0.4, 3000), "context-full").reply
        )

    def agent(self, client, steps):
        """One agent's sessions. It yields after each request, so that another agent may take a turn."""
        dice, (opening, title) = self.dice, CLIENTS[client]
        opening += dice.randint(22_000, 32_000) if "long-opening" in self.habits else self.size(600, 1, 6000)
        shared, folders = self.words(opening * 0.8), [self.words(opening * 0.2) for _ in range(self.folders)]
        earlier = []
        while steps > 0:
            is_resumed = earlier and dice.random() < 0.2
            if is_resumed:
                talk = earlier.pop(dice.randrange(len(earlier)))
            else:
                question = self.words(self.size(60, 1.8, 12_000))  # Some questions hold a pasted file.
                talk = Conversation(client, shared + dice.choice(folders), question)
                if title and client != "codex":
                    self.aside(client, title + len(question) // 4)
            for number in range(min(self.size(10, 0.9, 50), steps)):
                if talk.length > 0.75 * CTX:
                    talk = self.compact(talk, client)
                self.step(talk, client)
                if client == "codex" and number == 0 and not is_resumed:
                    self.aside(client, title + len(question) // 4)
                steps -= 1
                yield True
            earlier.append(talk)
            if "two-agents" not in self.habits:
                self.server.clock.sleep(self.size(400, 1.3, 10_000))
                if dice.random() < 0.1:
                    self.server.start(self.args, self.has_cache)
                    self._in_memory = talk

    def work(self, steps, folders):
        dice, self.folders = self.dice, folders
        self.timestamp_at, self.patience = dice.choice((0, 50, 97)), dice.choice((3000, 6000, 10_000))
        self.title_prompt, self.sub_agent_prompt = self.words(120), self.words(dice.randint(3000, 9000))
        self.server.start(self.args, self.has_cache)
        count = 2 if "two-agents" in self.habits else 1
        agents = [self.agent(dice.choice(list(CLIENTS)), steps // count) for _ in range(count)]
        while agents:
            agent = dice.choice(agents)
            if not next(agent, False):
                agents.remove(agent)


def habits_of(seed):
    """A third of the seeds are healthy, a third have one habit, and a third have two or three."""
    dice = random.Random(f"habits {seed}")
    return tuple(dice.sample(HABITS, (0, 1, dice.choice((2, 3)))[seed % 3]))


def play(seed, habits=None, steps=50, more_args=(), folders=2):
    dice, habits = random.Random(seed), habits_of(seed) if habits is None else habits
    budget, speed = dice.choice((1024, 2048)), dice.choice((120, 250, 450))
    args = ["--ctx", CTX, "--kv-disk-space-mb", budget if "small-budget" in habits else 131_072, *more_args]
    with simulated_server(dice.choice(("upstream", "late")), speed) as server:
        operator = Operator(dice, server, habits, [str(arg) for arg in args], "no-cache" not in habits)
        operator.work(steps, folders)
    return Day(habits, speed, server.lines, operator.truths)
