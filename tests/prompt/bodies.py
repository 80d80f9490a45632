"""Random request bodies, awkward in every way that clients are."""

import json

_BITS = [
    *("word", " and ", "\n", "\n\n", "12345", "é", "缓存", "😀", '"', "\\", "a & b < c > d", "  "),
    *("</tool_result>", "</｜DSML｜parameter>", "<think>", "<|user|>", "\ud83d ", "x\0y"),
]


def _text(chance):
    return "".join(chance.choices(_BITS, k=chance.randrange(8)))


def _content(chance):
    parts = [{"type": "text", "text": _text(chance)} for _ in range(chance.randrange(3))]
    return chance.choice([_text(chance), _text(chance), parts, None])


def _arguments(chance):
    values = [_text(chance), _text(chance), 1.5e30, 7, True, None, [1, {"k é": _text(chance)}]]
    return {name: chance.choice(values) for name in chance.sample(["path", 'a"<b', "n"], chance.randrange(4))}


def _openai_turns(chance, call_id):
    reply = {"role": "assistant", "content": _content(chance), "reasoning_content": _text(chance)}
    if chance.random() < 0.5:
        return [
            reply,
            {"role": chance.choice(["user", "user", "system", "developer"]), "content": _content(chance)},
        ]
    given = _arguments(chance)
    arguments = chance.choice([json.dumps(given), json.dumps(given, indent=1), given, "not json", ""])
    calls = [{"id": call_id, "function": {"name": "read", "arguments": arguments}}] * chance.randint(1, 2)
    results = [{"role": "tool", "tool_call_id": call_id, "content": _content(chance)} for _ in calls]
    return [{**reply, "tool_calls": calls}, *results]


def _anthropic_turns(chance, call_id):
    reply = [{"type": "thinking", "thinking": _text(chance)}, {"type": "text", "text": _text(chance)}]
    answer = [{"type": "text", "text": _text(chance)}]
    if chance.random() < 0.5:
        reply.append({"type": "tool_use", "id": call_id, "name": "read", "input": _arguments(chance)})
        answer.insert(0, {"type": "tool_result", "tool_use_id": call_id, "content": _content(chance)})
    return [{"role": "assistant", "content": reply}, {"role": "user", "content": answer}]


def random_body(chance, api):
    """`messages` comes last."""
    schemas = [{"name": f"tool{n}", "description": _text(chance)} for n in range(chance.randrange(3))]
    fields = {
        "model": chance.choice(["deepseek-chat", "deepseek-v4-flash"]),
        "thinking": chance.choice([{"type": "enabled"}, {"type": "disabled"}, False, None]),
        "reasoning_effort": chance.choice(["none", "low", "max", None]),
    }
    messages = [{"role": "user", "content": _content(chance)}]
    if api == "openai":
        fields["tools"] = [{"type": "function", "function": schema} for schema in schemas]
        fields["tool_choice"] = chance.choice(["auto", "auto", "none"])
        fields["think"] = chance.random() < 0.5
        messages[:0] = [{"role": "system", "content": _content(chance)}] * chance.randrange(2)
    else:
        fields["tools"] = [{**schema, "input_schema": {"type": "object"}} for schema in schemas]
        fields["tool_choice"] = {"type": chance.choice(["auto", "auto", "none"])}
        fields["output_config"] = {"effort": chance.choice(["none", "high"])}
        fields["system"] = chance.choice(
            [_content(chance), [{"text": "x-anthropic-id: 1"}, {"text": "Be brief."}]]
        )
    for turn in range(chance.randrange(4)):
        messages += (_openai_turns if api == "openai" else _anthropic_turns)(chance, f"call_{turn}")
    kept = chance.sample(sorted(fields), chance.randint(2, len(fields)))
    body = {key: fields[key] for key in kept} | {"messages": messages[: len(messages) - chance.randrange(2)]}
    text = json.dumps(body, indent=chance.choice([None, 2]), ensure_ascii=chance.random() < 0.5)
    return text.encode(errors="backslashreplace")
