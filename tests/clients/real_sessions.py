"""A part of `make clients`: each real client in a terminal, as a person uses it."""

import json
import os
import re
from collections import Counter
from textwrap import fill
from typing import NamedTuple

import pytest

from ds4ctl.clients.table import CLIENTS
from ds4ctl.demo.traffic import filler
from tests.clients.namespaces import only_loopback  # noqa: F401
from tests.clients.real_clients import shell_call
from tests.clients.terminal import Terminal
from tests.support.command import DS4CTL

pytestmark = pytest.mark.timeout(1200)


class Manners(NamedTuple):
    ready: str
    """What it shows when it waits for the first message."""
    stop: tuple[str, ...]
    plan: tuple[tuple[str, str], ...] = ()
    """The keys that lead to plan mode, each with what it then shows."""
    args: tuple[str, ...] = ()


# Codex cannot make its sandbox in every container.
NO_SANDBOX = ("--sandbox", "danger-full-access")
MANNERS = {
    "claude": Manners("manual mode on", ("Escape",), (("BTab", "accept edits on"), ("BTab", "plan mode on"))),
    "codex": Manners("deepseek-v4-flash default", ("Escape",), (("BTab", "Plan mode"),), NO_SANDBOX),
    "opencode": Manners("Ask anything", ("Escape", "Escape"), (("Tab", "Plan · "),)),
    "pi": Manners("(auto)", ("Escape",)),
}
BUSY = re.compile(r"esc (again )?(to )?interrupt|Working|[Cc]ompacting")
SHOWN = ("conversation", "prompt_tokens", "cached_tokens", "output_tokens", "source", "outcome", "change")
FILE_TOKENS = 2000


class Session:
    def __init__(self, name, node, ctx):
        self.name, self.node, self.manners = name, node, MANNERS[name]
        home, self.project = node.folder / "user", node.folder / "project"
        self.project.mkdir()
        # These are the answers to Claude Code's own first questions, which it asks with any server.
        trusted = {str(self.project): {"hasTrustDialogAccepted": True}}
        (home / ".claude.json").write_text(json.dumps({"hasCompletedOnboarding": True, "projects": trusted}))
        node.set("server.ctx", ctx)
        node.env["DS4_SIM_AGENTS"] = "1"
        node.up()
        command = [*DS4CTL, "launch", name, "--home", node.home.state, *self.manners.args]
        env = {"HOME": str(home), "PATH": os.environ["PATH"], "LANG": "C.UTF-8"}
        self.terminal = Terminal(command, env, self.project, node.folder / "tmux")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        # pytest shows this if the test fails.
        print(self.terminal.screen)
        for request in self.requests():
            print(*(request[key] for key in SHOWN))
        self.terminal.close()

    def requests(self):
        return [request for request in self.node.events("request") if request["client"]]

    def send(self, text):
        before = self.terminal.screen
        self.terminal.paste(text)
        self.terminal.until(lambda: self.terminal.screen != before, "the text to show")
        self.terminal.until_still()
        self.terminal.press("Enter")

    def until_idle(self):
        def is_idle():
            self.terminal.until_still()
            status = self.node.status()
            return not (status["requests"] or status["waiting"] or BUSY.search(self.terminal.screen))

        self.terminal.until(is_idle, "the turn to end")

    def turn(self, text):
        """Returns the turn's requests."""
        before = len(self.requests())
        self.send(text)
        self.terminal.until(lambda: self.requests()[before:], "a request")
        self.until_idle()
        return self.requests()[before:]

    def read_file(self, number):
        (self.project / f"{number}.txt").write_text(fill(filler(FILE_TOKENS, number)))
        return self.turn(shell_call(self.name, f"cat {number}.txt"))

    def stopped_turn(self, text):
        self.node.set_faults("hold")
        self.send(text)
        self.terminal.until(lambda: self.node.status()["requests"], "the prefill")
        for key in self.manners.stop:
            self.terminal.press(key)
            self.terminal.until(
                lambda: "esc again" in self.terminal.screen or self._has_left(), "the key's effect"
            )
        self.terminal.until(self._has_left, "the client to hang up")
        self.node.set_faults()
        self.until_idle()

    def _has_left(self):
        return all(request["client_left"] for request in self.node.status()["requests"])


def whole(request):
    return request["prompt_tokens"] + request["output_tokens"]


@pytest.mark.parametrize("name", CLIENTS)
def test_a_session_in_the_smallest_context(name, node):
    client = CLIENTS[name]
    with Session(name, node, client.smallest_context) as session:
        session.terminal.until_shown(session.manners.ready)
        first, *others = session.turn("Hello")
        assert len(others) <= (name == "codex"), "only Codex's request for a title cannot be turned off"
        [second] = session.turn("And once more")
        assert second["cached_tokens"] >= whole(first)

        session.stopped_turn("Never mind")
        [latest] = session.turn("Go on")
        assert latest["cached_tokens"] >= 0.8 * latest["prompt_tokens"]

        for number in range(client.smallest_context // FILE_TOKENS):
            requests = session.read_file(number)
            if [request["outcome"] for request in requests] != ["tool_calls", "stop"]:
                break
            assert requests[0]["cached_tokens"] >= whole(latest)
            latest = requests[1]
        assert number >= 3, "it compacted before it had read three files"
        after = session.turn("What next?")[-1]
        assert after["prompt_tokens"] < latest["prompt_tokens"], "it did not compact"
        [last] = session.turn("Thank you")
        assert last["cached_tokens"] >= whole(after)

        for key, shown in session.manners.plan:
            session.terminal.press(key)
            session.terminal.until_shown(shown)
        if session.manners.plan:
            [planning] = session.turn("Make a plan")
            # opencode changes a tool's description, which comes before all else.
            assert planning["cached_tokens"] >= whole(last) or name == "opencode"
        assert not [event for event in node.events("proxied") if event["status"] == 400]


def test_claude_asks_for_approval_in_the_usual_way_and_a_sub_agent_causes_no_side_request(node):
    with Session("claude", node, 100_000) as session:
        session.terminal.until_shown(session.manners.ready)
        session.send(shell_call("claude", "touch made"))
        session.terminal.until_shown("Do you want to proceed?")
        session.terminal.press("Enter")
        session.terminal.until(lambda: len(session.requests()) == 2, "the command's result")
        session.until_idle()
        assert (session.project / "made").exists()
        task = {"description": "Look", "prompt": "Look around", "subagent_type": "general-purpose"}
        session.turn(f"CALL Agent {json.dumps(task)}")
        session.terminal.until(lambda: len(session.requests()) >= 5, "the sub-agent's result")
        session.until_idle()
        conversations = Counter(request["conversation"] for request in session.requests())
        assert list(conversations.values())[1:] == [1]


def test_claude_compacts_when_the_server_refuses_a_full_context(node):
    with Session("claude", node, 100_000) as session:
        session.terminal.until_shown(session.manners.ready)
        for seed in range(4):
            [latest] = session.turn(filler(FILE_TOKENS, seed))
        node.set("server.ctx", ctx := whole(latest) + FILE_TOKENS // 2)
        node.call("reload")
        session.terminal.until(lambda: node.server()["ctx"] == ctx, "the smaller context")
        last = session.turn(filler(FILE_TOKENS, 4))[-1]
        assert [event for event in node.events("proxied") if event["status"] == 400]
        assert last["outcome"] == "stop" and last["prompt_tokens"] < latest["prompt_tokens"]
