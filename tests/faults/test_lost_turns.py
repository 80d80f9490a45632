"""Clients that never retry, on a node that is updated, rolled back, put to sleep and killed under them."""

import random
import threading
from collections import Counter
from contextlib import contextmanager

import pytest

from ds4ctl.demo.repository import add_commit
from ds4ctl.demo.traffic import Conversation, filler
from ds4ctl.errors import Failed
from tests.support.proxied import in_background, reload_with, up_with_proxy
from tests.support.soak import SEED, times
from tests.support.waiting import until

CLIENTS = 3
REQUESTS_PER_DISRUPTION = times(8, 30)


class Clients:
    """Each sends its next request as soon as it has a reply, so the node is never idle."""

    def __init__(self, url, streamed_share=0.7):
        self._streamed_share = streamed_share
        self.served, self.lost, self._in_flight = 0, [], 0
        self._is_paused = self._is_done = False
        self._changed = threading.Condition()
        self._running = [in_background(self._talk, url, number) for number in range(CLIENTS)]

    def _talk(self, url, number):
        chance, talk = random.Random(f"{SEED} {number}"), Conversation(url)
        while self._take_turn():
            if chance.random() < 0.1:
                talk = Conversation(url)
            error = None
            try:
                talk.say(
                    filler(60, chance.random()), max_tokens=8, stream=chance.random() < self._streamed_share
                )
            except OSError as caught:
                error = caught
            with self._changed:
                self._in_flight -= 1
                if error:
                    self.lost.append(repr(error))
                else:
                    self.served += 1
                self._changed.notify_all()

    def _take_turn(self):
        with self._changed:
            self._changed.wait_for(lambda: self._is_done or not self._is_paused)
            self._in_flight += not self._is_done
            return not self._is_done

    @contextmanager
    def between_replies(self):
        with self._changed:
            self._is_paused = True
            self._changed.wait_for(lambda: not self._in_flight)
        try:
            yield
        finally:
            with self._changed:
                self._is_paused = False
                self._changed.notify_all()

    def finish(self):
        with self._changed:
            self._is_done = True
            self._changed.notify_all()
        for client in self._running:
            client.result()


def update(node, clients, chance):
    newer = add_commit(node.repo, f"Change {chance.random()}")
    node.call("change", command="update")
    assert node.server()["commit"] == newer


def failed_update(node, clients, chance):
    fault = chance.choice(["crash-on-start", "crash-on-request", "error-on-request"])
    before = node.server()["commit"]
    add_commit(node.repo, f"Break it {chance.random()}", fault=fault)
    with pytest.raises(Failed, match="did not work"):
        node.call("change", command="update")
    assert node.server()["commit"] == before


def rollback(node, clients, chance):
    before = node.server()["commit"]
    node.call("change", command="rollback")
    assert node.server()["commit"] != before


def new_setting(node, clients, chance):
    pid = node.server()["pid"]
    reload_with(node, server__ctx=chance.randrange(50_000, 90_000))
    node.until_state("serving", other_than=pid)


def restart_when_idle(node, clients, chance):
    node.call("restart")


def sleep(node, clients, chance):
    """The clients come back at some moment of the stop, or after it."""
    pid = node.server()["pid"]
    with clients.between_replies():
        reload_with(node, proxy__idle_unload_seconds=0.2)
        states = chance.choice([("stopping", "sleeping"), ("sleeping",)])
        until(lambda: node.server()["state"] in states, "the sleep")
    until(lambda: node.server()["pid"] not in (None, pid), "the wake")
    reload_with(node, proxy__idle_unload_seconds=0)


def kill_daemon(node, clients, chance):
    node.kill_daemon()
    served = clients.served
    until(lambda: clients.served > served + CLIENTS, "replies with no daemon")
    node.up()


def kill_server(node, clients, chance):
    with clients.between_replies():
        node.kill(node.server()["pid"])


def kill_proxy(node, clients, chance):
    with clients.between_replies():
        node.kill(node.status()["proxy"]["pid"])


DISRUPTIONS = [
    update,
    failed_update,
    rollback,
    new_setting,
    restart_when_idle,
    sleep,
    kill_daemon,
    kill_server,
    kill_proxy,
]


@pytest.mark.timeout(times(180, 1800))
def test_no_request_is_lost(node):
    chance, done = random.Random(SEED), Counter()
    # Replies and loads take a moment, so that each disruption meets open and held requests.
    node.env |= {"DS4_SIM_DECODE_TPS": "100", "DS4_SIM_LOAD_SECONDS": "0.1"}
    up_with_proxy(node)
    clients = Clients(node.url)
    # The first update gives a rollback something to go back to.
    plan = [update]
    # The daemon's own tests meet each of the other disruptions with a request.
    for _ in range(times(1, 4)):
        disruptions = times([rollback, new_setting, kill_daemon], DISRUPTIONS)
        plan += chance.sample(disruptions, len(disruptions))
    try:
        for disrupt in plan:
            disrupt(node, clients, chance)
            done[disrupt.__name__] += 1
            enough = clients.served + REQUESTS_PER_DISRUPTION
            until(lambda enough=enough: clients.lost or clients.served >= enough, "replies", timeout=120)
            assert clients.lost == [], f"after {disrupt.__name__}, with SEED={SEED}"
            node.until_state("serving")
    finally:
        clients.finish()
    print(f"{clients.served} served and {len(clients.lost)} lost, across {dict(done)}")
    assert clients.lost == []
    assert clients.served >= times(30, 1000)


@pytest.mark.timeout(times(180, 1800))
def test_streaming_clients_lose_no_turn_to_a_server_that_is_killed_in_prefills(node):
    def is_held_in_prefill():
        # A prefill that is held reports a chunk of one token, which a free one never does.
        return node.logs()[-1].count("prefill chunk 1/") > held

    node.up()
    clients, kills = Clients(node.url, streamed_share=1), 0
    try:
        while clients.served < times(10, 1000) and not clients.lost:
            held, pid = node.logs()[-1].count("prefill chunk 1/"), node.server()["pid"]
            node.set_faults("hold")
            until(is_held_in_prefill, "a prefill")
            node.kill(pid)
            node.set_faults()
            kills, enough = kills + 1, clients.served + times(6, 25)
            until(lambda enough=enough: clients.lost or clients.served >= enough, "replies", timeout=120)
    finally:
        node.set_faults()
        clients.finish()
    print(f"{clients.served} served and {len(clients.lost)} lost, across {kills} kills")
    assert clients.lost == []
    until(lambda: sum(event["resent"] for event in node.events("proxied")) == kills, "a resend for each kill")
