import random

import pytest

from ds4ctl.proxy.messages import Mode, Orders
from ds4ctl.proxy.queue import Queue, Turn


def orders(mode=Mode.FORWARD, **fields):
    return Orders(serial=0, mode=mode, server_port=1, **{"hold_seconds": 3, **fields})


def run(queue):
    given = queue.give_slots()
    for turn in given:
        queue.note_connected(turn)
    return [turn.client for turn in given]


def queue_of(*clients, **fields):
    queue = Queue(orders(**fields), 0)
    queue.turns += [Turn(client) for client in clients]
    return queue, *queue.turns


def test_waiting_behind_others_does_not_count_against_the_hold():
    queue, first, second = queue_of("a", "b")
    assert run(queue) == ["a"]
    queue.advance(100)
    queue.turns.remove(first)
    queue.obey(orders(Mode.HOLD))
    queue.advance(102)
    assert (second.queued_seconds, second.held_seconds, list(second.behind)) == (100, 2, ["a"])
    assert not queue.has_run_out(second)
    queue.advance(103)
    assert queue.has_run_out(second)


def test_a_change_waits_for_earlier_requests_and_later_ones_wait_for_it():
    queue, first, second = queue_of("a", "b")
    run(queue)
    queue.obey(orders(Mode.HOLD, is_draining=True))
    queue.turns.append(late := Turn("late"))
    queue.turns.remove(first)
    assert run(queue) == ["b"]
    queue.turns.remove(second)
    assert run(queue) == [] and queue.is_held(late)


def test_a_change_that_cannot_get_its_turn_gives_way():
    queue, first = queue_of("a")
    run(queue)
    queue.obey(orders(Mode.HOLD, is_draining=True))
    queue.turns.append(late := Turn("late"))
    queue.advance(9)
    assert not queue.has_run_out(late)
    queue.turns.remove(first)
    assert run(queue) == ["late"]


@pytest.mark.parametrize("seed", range(20))
def test_any_history_keeps_the_slots_the_order_and_a_drained_server(seed):
    chance, now, slots = random.Random(seed), 0, 1 + seed % 3
    (queue,), mode, is_drained, arrived = queue_of(slots=slots), Mode.FORWARD, False, {}
    for _ in range(400):
        queue.advance(now := now + chance.choice((0, 0.1, 2)))
        running = [turn for turn in queue.turns if turn.is_sent]
        match chance.randrange(7):
            case 0 | 1:
                queue.turns.append(turn := Turn("client"))
                arrived[turn] = now
            case 2 | 3 if queue.turns:
                queue.turns.remove(chance.choice(running or queue.turns))
            case 4:
                for turn in running:
                    queue.note_death(turn)
            case 5:
                mode = chance.choice((Mode.FORWARD, Mode.HOLD))
                queue.obey(orders(mode, slots=slots, is_draining=mode is Mode.HOLD and chance.random() < 0.7))
        is_drained &= mode is Mode.HOLD
        waiting = [turn for turn in queue.turns if not turn.has_slot and not queue.is_held(turn)]
        given = queue.give_slots()
        assert given == waiting[: len(given)] and not (given and is_drained)
        for turn in given:
            queue.note_connected(turn)
            assert turn.deaths or turn.queued_seconds + turn.held_seconds == pytest.approx(
                now - arrived[turn]
            )
        running = [turn for turn in queue.turns if turn.is_sent]
        assert len(running) <= (1 if any(turn.deaths for turn in running) else slots)
        is_drained = mode is Mode.HOLD and all(map(queue.is_held, queue.turns))
