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
    queue.remove(first)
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
    queue.add(late := Turn("late"))
    queue.remove(first)
    assert run(queue) == ["b"]
    queue.remove(second)
    assert run(queue) == [] and queue.is_held(late)


def test_a_change_that_cannot_get_its_turn_gives_way():
    queue, first = queue_of("a")
    run(queue)
    queue.obey(orders(Mode.HOLD, is_draining=True))
    queue.add(late := Turn("late"))
    queue.advance(9)
    assert not queue.has_run_out(late)
    queue.remove(first)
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
                queue.add(turn := Turn("client"))
                arrived[turn] = now
            case 2 | 3 if queue.turns:
                queue.remove(chance.choice(running or queue.turns))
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


def simulate(clients, until, load=10, reply=1):
    """Each client is (preset, first arrival, turns), and asks again 0.2 s after each reply."""

    def told(mode, preset):
        return orders(
            mode, hold_seconds=900, presets=dict.fromkeys("abc", 1), preset=preset, load_seconds=load
        )

    queue, loads, waits = Queue(loaded := told(Mode.FORWARD, "a"), 0), [], []
    due, left = [first for _, first, _ in clients], [turns for *_, turns in clients]
    busy_until = 0
    for now in (tick / 10 for tick in range(until * 10)):
        queue.advance(now)
        if now >= busy_until and loaded.mode is Mode.HOLD:
            queue.obey(loaded := told(Mode.FORWARD, loaded.preset))
        for turn in [turn for turn in queue.turns if turn.is_sent and now >= busy_until]:
            queue.remove(turn)
            due[int(turn.client)] = now + 0.2
        for number, (preset, *_) in enumerate(clients):
            if left[number] and due[number] is not None and now >= due[number]:
                queue.add(Turn(str(number), preset))
                due[number], left[number] = None, left[number] - 1
        for turn in queue.give_slots():
            assert turn.preset in (None, loaded.preset)
            queue.note_connected(turn)
            busy_until = now + reply
            waits.append(now - turn.arrived)
        if queue.wanted_preset:
            assert not any(turn.has_slot for turn in queue.turns)
            loads.append(queue.wanted_preset)
            queue.obey(loaded := told(Mode.HOLD, queue.wanted_preset))
            busy_until = now + load
    return loads, waits, queue


@pytest.mark.parametrize("presets", ["ab", "ba", "bc"])
@pytest.mark.parametrize("reply", [1, 20])
def test_twelve_requests_at_once_for_two_presets_take_at_most_two_loads(presets, reply):
    loads, waits, _ = simulate([(presets[number % 2], 0, 1) for number in range(12)], 300, reply=reply)
    assert len(waits) == 12 and len(loads) <= 2


def test_two_clients_that_take_turns_are_served_in_groups():
    loads, waits, _ = simulate([("a", 0, 20), ("b", 0.5, 20)], 120)
    assert len(waits) == 40 and loads == ["b"]


@pytest.mark.parametrize("busy", [("a", "a"), (None, None), ("a", "b")])
def test_nobody_starves_beside_two_busy_clients(busy):
    loads, waits, queue = simulate([(busy[0], 0, 10_000), (busy[1], 0, 10_000), ("c", 5, 3)], 600)
    assert "c" in loads and all(turn.preset != "c" for turn in queue.turns)
    # Each other preset is loaded once, and then kept for three loads.
    assert max(waits) <= 2 * (10 + 30 + 2) + 10


def test_waiting_for_a_stopped_prefill_is_queueing_behind_its_client():
    queue, fay = queue_of("fay")
    queue.hold(object(), "erin")
    assert run(queue) == []
    queue.advance(18)
    assert (fay.queued_seconds, fay.held_seconds, list(fay.behind)) == (18, 0, ["erin"])
