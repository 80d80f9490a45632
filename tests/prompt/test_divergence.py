import json
import random
from itertools import combinations, takewhile
from operator import eq

import pytest

from ds4ctl.prompt.checkpoint_texts import checkpoint_text
from ds4ctl.prompt.divergence.compare import REMEDIES, compare
from ds4ctl.text import plain
from tests.support.captures import restore_cache

SYSTEM = "You maintain a lighthouse. Answer briefly, and never guess at the weather. 灯台を守る。"
ASK = ("user", "The lamp flickers whenever the wind turns north. What should I look at first, and why?")
REPLY = ("reply", "Look at the feed cable where it enters the lantern room; it may be chafing there.", "Hmm.")
RESULT = ("result", "cable: worn through at the second clamp, with salt on both of the terminals")
SECOND = ("reply", "Replace the cable between the clamps, then rinse and grease both terminals.", "So.")
THANKS = ("user", "Done, and it is steady now. How often should I inspect that run of cable from here on?")
TURNS = [ASK, REPLY, RESULT, SECOND, THANKS]
READ, WRITE, RING = (
    {"name": name, "description": f"Will {name} it.", "parameters": {"type": "object"}}
    for name in ("read", "write", "ring")
)


def deepseek(systems, tools, turns, tools_first=True):
    block = [f"## Tools\n\nCall them so.\n\n### Available Tool Schemas\n\n{tools}\n\nObey them."] * bool(
        tools
    )
    text = "<｜begin▁of▁sentence｜>" + "\n\n".join(block + systems if tools_first else systems + block)
    for kind, body, *reasoning in turns:
        thought = f"<think>{reasoning[0]}" if reasoning else ""
        text += {
            "user": f"<｜User｜>{body}",
            "result": f"<｜User｜><tool_result>{body}</tool_result>",
            "reply": f"<｜Assistant｜>{thought}</think>{body}<｜end▁of▁sentence｜>",
        }[kind]
    return text + "<｜Assistant｜><think>"


def deepseek_tools_last(systems, tools, turns):
    return deepseek(systems, tools, turns, tools_first=False)


def glm(systems, tools, turns):
    block = [f"## Tools\n\nSee <tools></tools>:\n<tools>\n{tools}\n</tools>\n\nCall.\n\nObey."] * bool(tools)
    text = "[gMASK]<sop>" + "".join(f"<|system|>{s}" for s in ["Reasoning Effort: High", *block, *systems])
    for kind, body, *reasoning in turns:
        text += {
            "user": f"<|user|>{body}",
            "result": f"<|observation|><tool_response>{body}</tool_response>",
            "reply": f"<|assistant|><think>{''.join(reasoning)}</think>{body}",
        }[kind]
    return text + "<|assistant|><think>"


@pytest.fixture(params=[deepseek, deepseek_tools_last, glm])
def chat(request):
    def render(systems=(SYSTEM,), tools=(READ, WRITE), turns=TURNS, **json_options):
        schemas = "\n".join(json.dumps(tool, **json_options) for tool in tools)
        return request.param(list(systems), schemas, turns).encode()

    return render


def shared_bytes(a, b):
    return len(list(takewhile(bool, map(eq, a, b))))


def verdict(a, b):
    found, mirrored = compare(a, b), compare(b, a)
    assert found.offset == shared_bytes(a, b)
    assert (found.cause, found.part) == (mirrored.cause, mirrored.part)
    return found.cause, found.part


TIMES = [
    ("2026-05-21T09:59:58Z", "2026-05-21T10:00:03Z"),
    ("2026-05-21T09:59:58.123456+02:00", "2026-05-21T09:59:58.923456+02:00"),
    ("2026-05-21 09:59", "2026-05-22 10:01"),
    ("2026-05-21_09-59-58", "2026-05-21_09-59-59"),
    ("20260521T095958Z", "20260521T100003Z"),
    ("5/9/2026", "5/10/2026"),
    ("31/12/25", "01/01/26"),
    ("21.05.2026", "22.05.2026"),
    ("Thursday, May 21, 2026", "Friday, May 22, 2026"),
    ("Thu May 21 09:59:58 UTC 2026", "Fri May 22 09:59:58 UTC 2026"),
    ("Thu, 21 May 2026 09:59:58 GMT", "Thu, 21 May 2026 09:59:59 GMT"),
    ("June 30th", "July 1st"),
    ("the 2nd of March", "the 3rd of March"),
    ("April 2026", "May 2026"),
    ("9:59 AM", "10:00 AM"),
    ("9:59 am", "9:59 pm"),
    ("3pm", "4pm"),
    ("Tuesday", "Thursday"),
    ("1779357598", "1779357603"),
    ("1779357598123", "1779357598999"),
    ("2026年5月21日", "2026年5月22日"),
    ("星期四", "星期五"),
    ("21 de mayo de 2026", "22 de mayo de 2026"),
]
IDS = [
    ("3f2b8c1e-20a4-4c7d-9e11-5a6b7c8d9e0f", "3f9d0a77-1b2c-4d3e-8f40-0a1b2c3d4e5f"),
    ("req_8Kd92LmQx7", "req_8Zp41VbNc3"),
    ("session 48213", "session 48977"),
    ("cch=a41f0;", "cch=9be72;"),
    ("/tmp/9f86d081884c", "/tmp/60303ae22b99"),
]
NEITHER = [("v1.2.3", "v1.2.4"), ("32 crates", "33 crates"), ("you may go", "you march on"), ("sun", "sat")]


@pytest.mark.parametrize(
    ("cause", "pairs"), [("timestamp", TIMES), ("volatile-id", IDS), ("edited-system", NEITHER)]
)
@pytest.mark.parametrize(
    "form", ["{} " + SYSTEM, SYSTEM + " It is {}.\nBe kind.", SYSTEM + "\n{}"], ids=["start", "middle", "end"]
)
def test_a_value_that_changes_in_the_system_prompt(chat, cause, pairs, form):
    found = {pair: verdict(*(chat([form.format(value)]) for value in pair)) for pair in pairs}
    assert found == dict.fromkeys(pairs, (cause, "system"))


CHANGES = [
    ({"tools": [WRITE, READ]}, "reordered-tools", "tools"),
    ({"sort_keys": True}, "reordered-tools", "tools"),
    ({"indent": 2}, "reordered-tools", "tools"),
    ({"tools": [READ, WRITE, RING]}, "changed-tools", "tools"),
    ({"tools": [RING, WRITE, READ]}, "changed-tools", "tools"),
    ({"tools": [WRITE]}, "changed-tools", "tools"),
    ({"tools": []}, "changed-tools", "tools"),
    ({"tools": [READ, WRITE | {"description": "Other."}]}, "changed-tools", "tools"),
    ({"systems": [SYSTEM, "It is 10:15, so hurry."]}, "late-system-message", "system"),
    ({"systems": [SYSTEM.replace("briefly", "at length")]}, "edited-system", "system"),
    ({"turns": [ASK, REPLY[:2], *TURNS[2:]]}, "dropped-reasoning", "reasoning"),
    ({"turns": [ASK, (*REPLY[:2], "Well."), *TURNS[2:]]}, "edited-reply", "reasoning"),
    ({"turns": [ASK, ("reply", REPLY[1] + " ", "Hmm."), *TURNS[2:]]}, "edited-reply", "reply"),
    ({"turns": [*TURNS[:3], THANKS]}, "edited-reply", "reply"),
    ({"turns": [ASK, REPLY, ("result", "[cleared]"), *TURNS[3:]]}, "changed-tool-result", "tool-result"),
    ({"turns": [*TURNS[:4], ("user", "It still flickers.")]}, "edited-message", "user"),
    ({"turns": [("user", ASK[1] + " Be quick."), *TURNS[1:]]}, "edited-message", "user"),
    ({"turns": [THANKS]}, "trimmed-history", "user"),
    ({"turns": [("user", "Write me a poem about gulls.")]}, "another-conversation", "user"),
    (
        {"systems": ["Give this chat a title."], "turns": [("user", "Gulls")]},
        "another-conversation",
        "system",
    ),
]


@pytest.mark.parametrize(("change", "cause", "part"), CHANGES)
def test_each_change_is_named(chat, change, cause, part):
    assert verdict(chat(), chat(**change)) == (cause, part)


def test_timestamps_outside_the_system_prompt(chat):
    times = ("10:15:01", "10:15:44")
    in_user = (chat(turns=[("user", f"[{when}] {ASK[1]}"), REPLY]) for when in times)
    assert verdict(*in_user) == ("timestamp", "user")
    in_tool = (chat(tools=[READ | {"description": f"As of {when}."}]) for when in times)
    assert verdict(*in_tool) == ("timestamp", "tools")


def test_a_date_near_the_change_or_in_unrelated_chats_is_not_blamed(chat):
    near = (chat([f"{SYSTEM} On 2026-05-21 be {mood}."]) for mood in ("kind", "stern"))
    assert verdict(*near)[0] == "edited-system"
    other = chat(["2026-05-22 Translate each line into Welsh for a child."], turns=[("user", "Good morning")])
    assert verdict(chat([f"2026-05-21 {SYSTEM}"]), other)[0] == "another-conversation"


def test_a_text_cut_anywhere_never_makes_reordered_tools_look_changed(chat):
    a, b = chat(tools=[READ, WRITE, RING]), chat(tools=[RING, READ, WRITE])
    causes = {compare(a, b[:end]).cause for end in range(0, len(b), 3)}
    assert causes == {None, "unknown", "reordered-tools"}


def test_texts_without_markers_have_no_cause():
    assert verdict(b"one thing", b"other") == ("unknown", "unknown")


def test_prefixes_and_equal_texts():
    text = "a灯b".encode()
    assert compare(text, text).relation == "equal"
    assert compare(text, b"").relation == "b-is-prefix"
    found = compare(text[:2], text)
    assert (found.relation, found.common_bytes, found.offset, found.cause) == ("a-is-prefix", 2, None, None)
    assert (found.before, found.a_after, found.b_after) == ("a", "", "灯b")


def test_context_is_whole_characters_and_shows_escapes():
    found = compare("x灯\x1b[31m".encode(), "x灰\r".encode())
    assert (found.offset, found.before, found.a_after, found.b_after) == (3, "x", "灯␛[31m", "灰␍")


def test_any_damage_gives_the_right_offset_and_printable_context(chat):
    chance, text = random.Random(1), chat()
    for _ in range(200):
        start, end = sorted(chance.choices(range(len(text)), k=2))
        a = text[:start] + chance.randbytes(chance.randrange(4)) + text[end:]
        b = text[: chance.randrange(2 * len(text))]
        found = compare(a, b)
        assert found.common_bytes == shared_bytes(a, b)
        assert found.remedy == REMEDIES.get(found.cause)
        context = found.before + found.a_after + found.b_after
        assert plain(context) == context


def real_texts(capture, folder):
    return [checkpoint_text(path) for path in sorted(restore_cache(capture, folder / "kv").glob("*.kv"))]


def test_real_checkpoints_of_separate_conversations(tmp_path):
    for a, b in combinations(real_texts("august-mixed", tmp_path), 2):
        found = compare(a, b)
        # One agent's tools came through two APIs, which name the schema differently.
        other_api = b"## Tools" in a and b"## Tools" in b and (b"input_schema" in a) != (b"input_schema" in b)
        expected = "changed-tools" if other_api else "another-conversation"
        assert found.cause == (None if a.startswith(b) or b.startswith(a) else expected)


def test_real_checkpoints_with_a_timestamp(tmp_path):
    stamped = [text for text in real_texts("guard-mixed", tmp_path) if b"Current time" in text]
    causes = {compare(a, b).cause for a, b in combinations(stamped[:6], 2)}
    assert causes - {None} == {"timestamp"}
