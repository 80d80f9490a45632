import asyncio
import json
import subprocess
import sys
from contextlib import asynccontextmanager
from functools import wraps
from pathlib import Path

import msgspec
import pytest
import zmq
from msgspec import to_builtins

from ds4ctl.config.settings import ModelSettings, NodeSettings
from ds4ctl.errors import BadInput
from ds4ctl.routing.vllm import VllmNode, event_stream, wire
from ds4ctl.routing.vllm.endpoints import Endpoints, endpoints
from tests.support.vllm import StandInVllm, eventually, payload, removed, stored

RECORDED = [
    json.loads(line)
    for line in (Path(__file__).parents[1] / "data/vllm-frames.jsonl").read_text().splitlines()
]
TEXT, OTHER = "the quick fox ran", "a slow dog walked"
TOKENS, OTHER_TOKENS = list(TEXT.encode()), list(OTHER.encode())


def on_a_loop(test):
    return wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


@pytest.fixture
def engine():
    with StandInVllm() as made:
        yield made


@asynccontextmanager
async def watching(engine, strategy="reusable", models=None, seconds=20, **changes):
    node = VllmNode("gpu", engine.settings(**changes), models or {}, strategy, tokenize_seconds=seconds)
    node.start()
    try:
        await eventually(engine.has_new_subscriber)
        await until(node, connected=True)
        if node.settings.vllm_replay != "off":
            await until(node, replay=True)
        yield node
    finally:
        await node.close()


async def until(node, **wanted):
    await eventually(lambda: wanted.items() <= to_builtins(node.status()).items(), wanted)
    return to_builtins(node.status())


async def reuse(node, prompt=TEXT):
    return (await node.score({"model": "m", "prompt": prompt}, "/v1/completions")).reusable_tokens


def recorded(version, socket):
    rows = [row for row in RECORDED if (row["vllm"], row["socket"]) == (version, socket)]
    return [(row, [bytes.fromhex(frame) for frame in row["frames_hex"]]) for row in rows]


def as_recorded(value):
    if isinstance(value, msgspec.Raw):
        return msgspec.msgpack.decode(value)
    if isinstance(value, list):
        return list(map(as_recorded, value))
    return {"hex": value.hex()} if isinstance(value, bytes) else value


@pytest.mark.parametrize("row", RECORDED, ids=lambda row: f"{row['vllm']}-{row['name']}")
def test_each_recorded_message_decodes_off_a_socket(row):
    with zmq.Context() as context, context.socket(zmq.PAIR) as sender, context.socket(zmq.PAIR) as receiver:
        sender.connect(f"tcp://127.0.0.1:{receiver.bind_to_random_port('tcp://127.0.0.1')}")
        sender.send_multipart([bytes.fromhex(frame) for frame in row["frames_hex"]])
        frames, expect = receiver.recv_multipart(), row["expect"]
    assert wire.ends_replay(frames) == ("end" in expect)
    if "from_seq" in expect:
        assert wire.replay_request(expect["from_seq"]) == frames
    if "seq" in expect:
        sequence, body = wire.numbered(frames)
        batch = wire.batch(body)
        assert (sequence, batch.ts, batch.data_parallel_rank) == (expect["seq"], 1700000000.5 + sequence, 0)
        for raw, wanted in zip(batch.events, expect["events"], strict=True) if "events" in expect else ():
            event = wire.event(raw)
            fields = {name: as_recorded(value) for name, value in msgspec.structs.asdict(event).items()}
            found = {name: value for name, value in fields.items() if value is not None}
            used = {name: value for name, value in wanted.items() if name not in ("locality", "session_id")}
            assert found | {"type": event.__struct_config__.tag} == used


@pytest.mark.parametrize("version", ["0.23.0", "0.24.0", "0.35.0"])
@on_a_loop
async def test_a_recorded_stream_means_what_it_says(engine, version):
    meanings = {
        "store_two_groups": (100, 12),
        "store_child": (100, 16),
        "remove_old_window_block": (100, 16),
        "remove_tail_window_block": (100, 12),
        "remove_full_block": (100, 0),
        "sparse_window_store": (200, 16),
        "salted": (300, 0),
        "cleared": (200, 0),
    }
    async with watching(engine) as node:
        for count, (row, frames) in enumerate(recorded(version, "sub"), 1):
            engine.send(frames)
            view = await until(node, batches=count)
            if row["name"] in meanings:
                first, expected = meanings[row["name"]]
                assert await reuse(node, list(range(first, first + 17))) == expected, row["name"]
        assert (view["blocks"], view["partial_evictions"], any(view["skipped"].values())) == (0, 3, False)


@pytest.mark.parametrize("version", ["0.23.0", "0.24.0", "0.35.0"])
@on_a_loop
async def test_a_recorded_replay_fills_a_gap(engine, version):
    live, [(row, request)] = recorded(version, "sub"), recorded(version, "dealer_send")
    async with watching(engine) as node:
        engine.edit_replay = lambda _: [frames for _, frames in recorded(version, "dealer_recv")]
        for _, frames in [*live[: row["expect"]["from_seq"]], live[-1]]:
            engine.send(frames)
        view = await until(node, batches=len(live))
        assert (engine.replay_requests[-1], view["gaps"], view["restarts"]) == (request, 1, 0)


@on_a_loop
async def test_the_view_and_the_strategies_after_a_partial_eviction(engine):
    chat = {"model": "m", "messages": [{"role": "user", "content": TEXT}], "chat_template_kwargs": {"a": 1}}
    async with watching(engine, models={"m": ModelSettings((0, 8))}) as node:
        engine.publish(stored(TOKENS), stored(TOKENS, group=1, window=8), removed(TOKENS, [3], group=1))
        view = json.loads(json.dumps(await until(node, batches=1)))
        assert (view["index"], view["blocks"], view["partial_evictions"]) == ("whole", 4, 1)
        assert [(row["kind"], row["window"], row["coverage"]) for row in view["groups"]] == [
            ("full_attention", None, 1),
            ("sliding_window", 8, 0.75),
        ]
        for node.strategy, model, expected in [
            ("reusable", "m", 12),
            ("reusable", "unlisted", 12),
            ("hybrid-model", "m", 16 * 0.65),
            ("longest-prefix", "m", 16),
            ("hybrid-model", "unlisted", 16),
        ]:
            score = await node.score(chat | {"model": model, "stream": True}, "/v1/chat/completions?x=1")
            assert (score.reusable_tokens, score.prompt_tokens) == (12, 17)
            assert score.score == pytest.approx(expected)
            assert "group 1 (window 8) holds 3 of 4 blocks" in score.explanation
        assert "by longest prefix" in score.explanation and engine.tokenized[0] == chat


@on_a_loop
async def test_a_late_subscriber_catches_up_at_the_usual_replay_endpoint(engine):
    engine.publish(stored(TOKENS))
    async with watching(engine, vllm_replay=None) as node:
        assert (await until(node, batches=1))["index"] == "whole"
        assert await reuse(node) == 16


@on_a_loop
async def test_a_replay_with_a_hole_is_asked_for_again(engine):
    for block in range(4):
        engine.publish(stored(TOKENS[: block * 4 + 4], first=block))
    engine.edit_replay = lambda messages: messages[:1] + messages[2:] if len(messages) == 5 else messages
    async with watching(engine) as node:
        assert (await until(node, batches=4))["index"] == "whole"
        assert await reuse(node) == 16


@on_a_loop
async def test_a_lost_last_batch_is_found(engine, monkeypatch):
    monkeypatch.setattr(event_stream, "QUIET_SECONDS", 0.05)
    async with watching(engine) as node:
        engine.publish(stored(TOKENS), lost=True)
        await until(node, batches=1)
        assert await reuse(node) == 16


@pytest.mark.parametrize("replay", ["too short", "silent", "off"])
@on_a_loop
async def test_a_gap_that_cannot_be_filled_drops_the_index(replay):
    with StandInVllm(kept=1) as engine:
        async with watching(engine, **({"vllm_replay": "off"} if replay == "off" else {})) as node:
            engine.publish(stored(TOKENS))
            await until(node, batches=1)
            if replay == "silent":
                engine.edit_replay = lambda _: []
            engine.publish(removed(TOKENS, [0]), lost=True)
            engine.publish(stored(OTHER_TOKENS))
            view = await until(node, batches=2)
            assert (view["index"], view["gaps"]) == ("partial", 1)
            assert (await reuse(node), await reuse(node, OTHER)) == (0, 16)
            engine.publish({"type": "AllBlocksCleared"})
            await until(node, index="whole")


@on_a_loop
async def test_a_sequence_that_goes_back_is_a_restart(engine):
    async with watching(engine, vllm_replay="off") as node:
        engine.publish(stored(TOKENS), stored(TOKENS, group=1, window=8))
        engine.sequence = 0
        engine.publish(stored(OTHER_TOKENS))
        view = await until(node, batches=2)
        assert (view["restarts"], view["index"], len(view["groups"])) == (1, "whole", 1)
        assert (await reuse(node), await reuse(node, OTHER)) == (0, 16)


@pytest.mark.parametrize("missed", [0, 1, 3])
@on_a_loop
async def test_a_restart_is_seen_though_no_sequence_goes_back(engine, missed):
    async with watching(engine) as node:
        engine.publish(stored(TOKENS))
        await until(node, batches=1)
        engine.stop()
        await until(node, reachable=False)
        assert "no event stream" in (await node.score({"prompt": TEXT}, "/v1/completions")).explanation
        engine.start(*[stored(OTHER_TOKENS)] * missed)
        await until(node, restarts=1, batches=1 + missed, index="whole")
        assert (await reuse(node), await reuse(node, OTHER)) == (0, 16 if missed else 0)


@on_a_loop
async def test_the_subscriber_binds_for_a_publisher_that_connects():
    with zmq.Context() as context, context.socket(zmq.SUB) as occupant:
        address = f"tcp://127.0.0.1:{occupant.bind_to_random_port('tcp://127.0.0.1')}"
        settings = NodeSettings(vllm_events=address, vllm_subscriber="bind", vllm_replay="off")
        node = VllmNode("gpu", settings, {}, "reusable")
        node.start()
        await eventually(lambda: "in use" in node.status().error)
    await eventually(lambda: "no event stream" in node.status().error)
    with StandInVllm(events=address, connects=True) as engine:
        await eventually(engine.has_new_subscriber)
        engine.publish(stored(TOKENS))
        await until(node, batches=1, connected=True)
        assert await reuse(node, TOKENS) == 16
        assert "`url`" in (await node.score({"prompt": TEXT}, "/v1/completions")).explanation
        await node.close()


@on_a_loop
async def test_ranks_have_their_own_streams(engine):
    for _ in range(20):
        first = StandInVllm(events="tcp://127.0.0.1:*")
        port = int(first.events.rpartition(":")[2])
        try:
            second = StandInVllm(events=f"tcp://127.0.0.1:{port + 1}")
            break
        except zmq.ZMQError:
            first.close()
    with first, second:
        async with watching(first, vllm_ranks=2, vllm_replay="off") as node:
            await eventually(second.has_new_subscriber)
            first.publish(stored(TOKENS))
            second.publish(stored(TOKENS[:8]))
            await until(node, batches=2, blocks=6, restarts=0)
            score = await node.score({"prompt": TEXT}, "/v1/completions")
            assert (score.reusable_tokens, score.estimate) == (12, True)


@on_a_loop
async def test_bad_messages_are_counted_and_the_stream_goes_on(engine, caplog):
    async with watching(engine) as node:
        engine.publish(stored(TOKENS))
        engine.send([b"one frame"])
        engine.send([b"", b"short", payload()])
        for raw in (b"", b"\xc1", b"\x92\x01\x91" + b"\x91" * 1_000_000, b"\x92\x01\xdd\xff\xff\xff\xff"):
            engine.publish(raw=raw)
        bad = [7, stored(TOKENS, group=64), stored(TOKENS, token_ids=[-1])]
        engine.publish(*bad, {"type": "Novel"}, stored(OTHER_TOKENS))
        view = await until(node, batches=6)
        assert (view["skipped"]["malformed"], view["skipped"]["unknown_events"]) == (9, 1)
        assert (view["index"], await reuse(node), await reuse(node, OTHER)) == ("partial", 16, 16)
    assert not caplog.text


@on_a_loop
async def test_an_oversized_frame_is_a_lost_batch(engine):
    async with watching(engine) as node:
        engine.publish(raw=bytes(wire.MAX_FRAME + 1))
        await eventually(engine.has_new_subscriber)
        engine.publish(stored(TOKENS))
        await until(node, batches=1, index="partial")
        assert await reuse(node) == 16


@on_a_loop
async def test_other_tasks_run_during_a_huge_event_and_a_flood(engine):
    huge = stored([], block_hashes=list(range(60_000)), token_ids=[1] * 240_000)
    async with watching(engine) as node:
        engine.publish(huge)
        for _ in range(5000):
            engine.publish()
        views = []
        while not views or views[-1]["batches"] < 5001:
            views.append(to_builtins(node.status()))
            await asyncio.sleep(0)
        assert any(0 < view["blocks"] < 60_000 for view in views)
        assert any(1 < view["batches"] < 5001 for view in views)
        assert await reuse(node, [1] * 240_001) == 240_000


@pytest.mark.parametrize(
    ("reply", "body", "path", "reason"),
    [
        ((400, TEXT.encode()), {"prompt": TEXT}, "/v1/completions", "answered 400"),
        ((200, b"<html>"), {"prompt": TEXT}, "/v1/completions", "no list of tokens"),
        ((200, b'{"tokens": [1.5]}'), {"prompt": TEXT}, "/v1/completions", "no list of tokens"),
        ("hang", {"prompt": TEXT}, "/v1/completions", "did not answer"),
        (None, {"prompt": 3}, "/v1/completions", "no prompt"),
        (None, {}, "/v1/chat/completions", "no messages"),
        (None, {"input": TEXT}, "/v1/responses", "only chat and completion"),
        (None, [], "/v1/completions", "cannot be scored"),
    ],
)
@on_a_loop
async def test_a_failure_to_tokenize_is_a_zero_with_its_reason(engine, reply, body, path, reason):
    engine.reply = reply
    if reply == "hang":
        engine.answering.clear()
    async with watching(engine, seconds=0.05 if reply == "hang" else 20) as node:
        score = await node.score(body, path)
    assert (score.reusable_tokens, score.score, score.prompt_tokens) == (0, 0, None)
    assert reason in score.explanation
    assert TEXT not in score.explanation


def test_the_extra_is_needed_only_to_start_and_its_absence_is_explained(engine):
    script = f"""
import sys
from ds4ctl.config.settings import NodeSettings
from ds4ctl.routing.vllm import VllmNode
assert not {{"zmq", "httpx2"}} & set(sys.modules)
sys.modules["zmq"] = None
node = VllmNode("gpu", NodeSettings(vllm_events={engine.events!r}), {{}}, "reusable")
node.start()
print(node.status().error)
"""
    shown = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "`vllm` extra, and zmq is missing" in shown


def test_endpoints_follow_from_the_settings():
    def of(events, **more):
        return endpoints(NodeSettings(vllm_events=events, **more))

    assert of("tcp://gpu:5557") == [Endpoints("tcp://gpu:5557", "tcp://gpu:5558", False)]
    assert of("tcp://gpu:5557", vllm_ranks=2)[1] == Endpoints("tcp://gpu:5558", "tcp://gpu:5560", False)
    assert of("tcp://*:5557", url="http://gpu:8000") == [Endpoints("tcp://*:5557", "tcp://gpu:5558", True)]
    assert of("tcp://*:5557")[0].replay is None
    for unusable in ({"vllm_ranks": 2}, {"vllm_subscriber": "bind"}):
        with pytest.raises(BadInput):
            of("ipc:///run/kv", **unusable)
