"""Four clients against a real node, with stops, crashes and daemon kills."""

import http.client
import json
import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass

from ds4ctl.api.events import decode_event
from ds4ctl.api.usage import split_time
from ds4ctl.demo.server.transcript import render
from ds4ctl.demo.traffic import filler
from tests.support.soak import SEED, times
from tests.support.waiting import until

CLIENTS = ("claude-cli/2", "codex/1", "opencode/1", "pi/1")
TURNS, FAULTS = times(8, 150), times(2, 24)
SYSTEM = {"role": "system", "content": filler(600)}


@dataclass
class Turn:
    conversation: int
    prompt_tokens: int
    seconds: float = 0
    reply: str | None = None


def send(port, client, messages, dice, turn):
    """A client that stops does so after a piece of the reply, or after some time without one."""
    stream, stops = dice.random() < 0.7, dice.random() < 0.2
    body = {"model": "deepseek-chat", "messages": messages, "max_tokens": 40, "stream": stream}
    body["stream_options"] = {"include_usage": dice.random() < 0.5}
    patience = dice.uniform(0.2, 0.6) if stops else 120
    began = time.time()
    with (
        suppress(TimeoutError),
        closing(http.client.HTTPConnection("127.0.0.1", port, timeout=patience)) as link,
    ):
        link.request("POST", "/v1/chat/completions", json.dumps(body), {"User-Agent": client})
        with link.getresponse() as response:
            text = ""
            if not stream and response.status == 200:
                turn.reply = json.load(response)["choices"][0]["message"]["content"]
            for line in response:
                if line.startswith(b"data: {"):
                    event = json.loads(line[6:])
                    text += "".join(each["delta"].get("content", "") for each in event.get("choices", ()))
                    if "error" in event or (stops and text):
                        break
                elif line.startswith(b"data: [DONE]"):
                    turn.reply = text
    turn.seconds = time.time() - began


def agent(port, client, progress):
    """All agents have the same system prompt, and each goes back and forth between its conversations."""
    dice, talks, turns = random.Random(f"{SEED} {client}"), [], []
    for _ in range(TURNS):
        if not talks or dice.random() < 0.15:
            talks.append([SYSTEM, {"role": "user", "content": filler(dice.randint(50, 900), dice.random())}])
            number = len(talks) - 1
        else:
            number = dice.randrange(max(len(talks) - 2, 0), len(talks))
        messages = talks[number]
        turns.append(turn := Turn(number, render(messages, None).tokens))
        send(port, client, messages, dice, turn)
        if turn.reply is not None:
            messages.append({"role": "assistant", "content": turn.reply})
        if turn.reply is not None or dice.random() < 0.5:
            messages.append({"role": "user", "content": filler(dice.randint(20, 400), dice.random())})
        progress.release()
    return turns


def test_every_request_has_its_client_its_conversation_and_its_whole_time(node):
    node.env |= {"DS4_SIM_PREFILL_TPS": "12000", "DS4_SIM_DECODE_TPS": "600"}
    node.up()
    progress, dice = threading.Semaphore(0), random.Random(SEED)
    with ThreadPoolExecutor(len(CLIENTS)) as pool:
        agents = {client: pool.submit(agent, node.port, client, progress) for client in CLIENTS}

        def after_turns(count):
            assert all(progress.acquire(timeout=60) for _ in range(count))

        for fault in range(FAULTS):
            after_turns(len(CLIENTS) * TURNS // (FAULTS + 1) - 4)
            if fault % 2:
                node.kill_daemon()
                after_turns(3)
                node.up()
            else:
                time.sleep(dice.uniform(0, 0.1))
                os.kill(node.until_state("serving")["pid"], signal.SIGKILL)
        turns = {client: each.result() for client, each in agents.items()}
    until(lambda: len(node.events("proxied")) >= len(CLIENTS) * TURNS, "every end to be recorded")
    until(lambda: not node.status()["requests"], "the server to be idle")

    proxied, truths = sorted(node.events("proxied"), key=lambda each: each["started_at"]), {}
    for client in CLIENTS:
        ids = [each["request_id"] for each in proxied if each["client"] == client]
        truths |= {name: (client, turn) for name, turn in zip(ids, turns[client], strict=True)}
    requests = [each for each in node.events("request") if not each["is_verification"]]
    conversations, errors = set(), []
    for request in requests:
        client, turn = truths[request["request_id"]]
        assert (request["client"], request["prompt_tokens"]) == (client, turn.prompt_tokens)
        conversations.add((request["conversation"], (client, turn.conversation)))
        errors.append(abs(request["total_seconds"] - turn.seconds))
    assert len(conversations) == len(dict(conversations)) == len({true for _, true in conversations})
    answered = {name for name, (_, turn) in truths.items() if turn.reply is not None}
    assert answered <= {each["request_id"] for each in requests}
    resent, left = sum(each["resent"] for each in proxied), sum(each["client_left"] for each in requests)
    print(
        f"{len(requests)} starts, {resent} resent, {left} left; worst error of the time {max(errors):.3f} s"
    )
    # Only the soak has a machine to itself.
    assert max(errors) < times(5, 0.1)

    # The parts of an answered request's starts add up to what its client measured, however often it was sent.
    seconds = Counter()
    for request in requests:
        seconds[request["request_id"]] += split_time(decode_event(request)).whole
    assert max(abs(seconds[name] - truths[name][1].seconds) for name in answered) < times(5, 0.2)
    served = Counter(truths[name][0].partition("/")[0] for name in seconds)
    rows = node.json("usage", "--by", "client")["rows"]
    assert {row["name"]: row["requests"] for row in rows if row["name"] != "ds4ctl"} == served
