"""The manual names only what exists."""

import re

import click
import pytest

from ds4ctl import errors
from ds4ctl.clients.table import CLIENTS
from tests.support import manual

PAGES = [manual.ROOT / "README.md", *sorted((manual.ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
FENCED = re.compile(r"^```.*?^```$", re.MULTILINE | re.DOTALL)
# A line of the server's log, which only looks like a command.
SERVER_WORDS = "prompt start"
# Flags of ds4-server, journalctl and the benchmarks.
OTHER_PROGRAMS = re.compile(
    r"--(cors|kv-.*|dir-steering-.*|quality|ssd-.*|batched-session|settings|trace|mtp-model|vision|mtp"
    r"|prefill-chunk|gpu-.*|role|layers|unit|leak|whole)"
)


def read(page):
    return page.read_text(encoding="utf-8")


def prose(page):
    return FENCED.sub("", read(page))


def spans(page):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(page))]


def links(page):
    return [target for target in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in target]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def flags(context):
    return {flag for option in context.command.get_params(context) for flag in option.opts}


def unknown_words(words):
    """The commands and flags that do not exist. Arguments may be missing or be placeholders."""
    context, remaining = manual.root(), iter(words)
    for word in remaining:
        word = word.strip("[]")
        if word in ("--home", "--node") and word in flags(context):
            next(remaining, None)
        elif re.match(r"--?[a-z]\S*$", word):
            if word.partition("=")[0] not in flags(context):
                yield word
        elif isinstance(context.command, click.Group) and word.islower():
            context = manual.child(context, word)
            if not context:
                yield word
                return


def test_the_page_of_commands_is_current():
    assert read(manual.PAGE) == manual.render(), "Run `make docs`."


def test_the_state_diagrams_are_current():
    page = read(manual.ARCHITECTURE)
    assert page.count("stateDiagram-v2") == 1
    assert page == manual.with_diagrams(page), "Run `make docs`."


def test_the_settings_of_clients_are_current():
    page = read(manual.CLIENTS)
    assert "CLAUDE_CODE_MAX_CONTEXT_TOKENS" in page
    assert page == manual.with_client_tables(page), "Run `make docs`."


def test_every_exit_code_is_listed():
    for kind in (errors.Failed, *errors.Failed.__subclasses__()):
        assert f"\n| {kind.exit_code} | " in read(manual.PAGE)


@each_page
def test_links_resolve(page):
    broken = []
    for link in links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_readme_links_every_page():
    assert {f"docs/{page.name}" for page in PAGES[1:]} <= {link.partition("#")[0] for link in links(PAGES[0])}


@each_page
def test_commands_and_flags_exist(page):
    every_flag = {flag for context in manual.walk(manual.root()) for flag in flags(context)}
    every_flag |= {word for client in CLIENTS.values() for word in client.refused}
    lines = [line for block in FENCED.findall(read(page)) for line in block.splitlines()]
    wrong = []
    for span in spans(page):
        first = span.split()[0] if span else ""
        lines.append(f"ds4ctl {span}" if first in manual.SUMMARIES and span != SERVER_WORDS else span)
        if re.match(r"--[a-z]", first) and first not in every_flag and not OTHER_PROGRAMS.fullmatch(first):
            wrong.append(span)
    for line in lines:
        wrong += [line for words in manual.invocations(line) if any(unknown_words(words))]
    assert not wrong


def test_a_wrong_command_or_flag_would_be_found():
    assert list(unknown_words(["--node", "a", "cache", "ls", "--dri", "x"])) == ["--dri"]
    assert list(unknown_words(["cache", "list"])) == ["list"]


@each_page
def test_files_of_the_project_exist(page):
    named = re.findall(r"(?<![\w/.])(?:benchmarks|tests|ds4ctl)/[\w/]+\.py", read(page))
    assert [path for path in named if not (manual.ROOT / path).exists()] == []


def test_the_architecture_covers_every_package_and_names_real_modules():
    source, named = manual.ROOT / "ds4ctl", spans(manual.ROOT / "docs/architecture.md")
    packages = {str(file.parent.relative_to(source)) for file in source.glob("*/**/__init__.py")}
    assert {name for name in packages if not name.startswith("tui/views/")} <= set(named)
    assert [name for name in named if name.endswith(".py") and not (source / name).exists()] == []
