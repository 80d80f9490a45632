"""Requests read back from the prompts that real server code stored."""

import html
import json
import re

from ds4ctl.home import Home
from ds4ctl.prompt.matching import Checkpoint
from ds4ctl.queries.cache import list_cache

_CALL = re.compile(r'<｜DSML｜invoke name="(.*?)">(.*?)</｜DSML｜invoke>', re.DOTALL)
_PARAMETER = re.compile(r'parameter name="(.*?)" string="(\w+)">(.*?)</｜DSML｜parameter>', re.DOTALL)


def checkpoints_in(directory):
    files = list_cache(Home(directory / "no-home"), directory).files
    return [Checkpoint.from_listing(file) for file in files if file.valid]


def request_for(text, template):
    """An OpenAI body whose prompt starts with this text, which may stop inside its last message."""
    opening, *turns = re.split("(<｜User｜>|<｜Assistant｜>)", text.removeprefix("<｜begin▁of▁sentence｜>"))
    schemas = []
    if template.preamble in opening:
        before, _, rest = opening.partition(template.preamble)
        listed, _, after = rest.partition(template.closing)
        schemas, opening = listed.split("\n"), before.removesuffix("\n\n") + after.removeprefix("\n\n")
    messages = [{"role": "system", "content": opening}]
    for marker, turn in zip(turns[::2], turns[1::2], strict=True):
        if marker == "<｜Assistant｜>":
            messages.append(_reply(turn.removesuffix("<｜end▁of▁sentence｜>")))
        elif turn.startswith("<tool_result>"):
            results = [result.removesuffix("</tool_result>") for result in turn.split("<tool_result>")[1:]]
            messages += [{"role": "tool", "content": html.unescape(result)} for result in results]
        else:
            messages.append({"role": "user", "content": turn})
    tools = ",".join(f'{{"type": "function", "function": {schema}}}' for schema in schemas)
    think = json.dumps("<｜Assistant｜><think>" in text)
    return f'{{"think": {think}, "tools": [{tools}], "messages": {json.dumps(messages)}}}'.encode()


def _reply(turn):
    reasoning, _, said = turn.removeprefix("<think>").partition("</think>")
    content, _, block = said.partition("\n\n<｜DSML｜tool_calls>")
    calls = [
        {
            "name": name,
            "arguments": json.dumps(
                {
                    key: value if kind == "true" else json.loads(value)
                    for key, kind, value in _PARAMETER.findall(inside)
                }
            ),
        }
        for name, inside in _CALL.findall(block)
    ]
    tool_calls = [{"function": call} for call in calls]
    return {"role": "assistant", "content": content, "reasoning_content": reasoning, "tool_calls": tool_calls}
