"""`ds4ctl launch`, with a stand-in for the client. `make clients` runs the real ones."""

import json
import os
import subprocess
import sys
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest

from ds4ctl.clients.arguments import check_arguments
from ds4ctl.clients.endpoint import Endpoint
from ds4ctl.clients.invocation import plan_invocation
from ds4ctl.clients.table import CLAUDE, CLIENTS, CODEX, OPENCODE
from ds4ctl.errors import BadInput

KEY = "s3cret-key"
ENDPOINT = Endpoint("http://127.0.0.1:8123", "glm-5.3-flash", 40_000, hold_seconds=900)
STAND_IN = f"""#!{sys.executable}
import json, os, sys
print(json.dumps({{"args": sys.argv[1:], "env": dict(os.environ), "umask": os.umask(0)}}))
sys.exit(7)
"""


@pytest.fixture(autouse=True)
def empty_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.mark.parametrize("client", CLIENTS.values(), ids=CLIENTS)
def test_each_client_is_told_the_address_model_and_context_and_keeps_its_arguments(client):
    invocation = plan_invocation(client, ENDPOINT, ["-p", "two words"], {})
    shown = invocation.as_shell()
    assert all(fact in shown for fact in ("http://127.0.0.1:8123", "glm-5.3-flash", "40000"))
    assert "$" not in shown.replace("$DS4CTL_API_KEY", "")
    assert invocation.command[-2:] == ["-p", "two words"]
    assert all(Path(arg).is_file() for arg in invocation.command if arg.endswith(".js"))


def test_the_flags_of_codex_are_toml_and_outlast_the_hold():
    flags = plan_invocation(CODEX, ENDPOINT, [], {}).command[2::2]
    assert tomllib.loads("\n".join(flags))["model_providers"]["ds4ctl"]["stream_idle_timeout_ms"] > 900_000


def test_the_users_tuning_stays_but_not_their_other_server_or_its_key():
    own = {"API_TIMEOUT_MS": "5", "ANTHROPIC_BASE_URL": "elsewhere", "ANTHROPIC_API_KEY": "paid", "A": "b"}
    own |= {"http_proxy": "elsewhere", "NO_PROXY": "intranet"}
    env = plan_invocation(CLAUDE, ENDPOINT, [], own).environment(own, KEY)
    assert (env["API_TIMEOUT_MS"], env["A"], env["ANTHROPIC_BASE_URL"]) == ("5", "b", ENDPOINT.url)
    assert env["no_proxy"] == "intranet,127.0.0.1"
    assert "ANTHROPIC_API_KEY" not in env


def settings_for_claude(*args):
    _, flag, settings, *others = plan_invocation(CLAUDE, ENDPOINT, args, {}).command
    assert flag == "--settings"
    return json.loads(settings), others


@pytest.mark.parametrize("name", [".claude/settings.json", ".claude.json", "p/.claude/settings.local.json"])
def test_the_files_of_claude_cannot_name_another_server_or_key(tmp_path, monkeypatch, name):
    (file := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / "p/src").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "p/src")
    for harmless in ('{"env": {"API_TIMEOUT_MS": "5"}}', "[]", "{"):
        file.write_text(harmless)
        settings, _ = settings_for_claude()
        assert settings["env"]["ANTHROPIC_BASE_URL"] == ENDPOINT.url
        assert not {"API_TIMEOUT_MS", CLAUDE.key_variable, "apiKeyHelper"} & {*settings, *settings["env"]}
    file.write_text('{"env": {"ANTHROPIC_AUTH_TOKEN": "other"}}')
    settings, _ = settings_for_claude()
    assert (settings["env"][CLAUDE.key_variable], settings["apiKeyHelper"]) == ("", "echo ds4ctl")


def test_the_users_own_settings_flag_is_added_to_and_a_file_is_never_put_on_the_command_line(tmp_path):
    own = '{"theme": "x", "env": {"A": "b", "ANTHROPIC_BASE_URL": "elsewhere"}}'
    for flag in (["--settings", own], [f"--settings={own}"]):
        settings, others = settings_for_claude("-p", *flag, "--", "--settings")
        assert (settings["theme"], settings["env"]["A"], others) == ("x", "b", ["-p", "--", "--settings"])
        assert settings["env"]["ANTHROPIC_BASE_URL"] == ENDPOINT.url
    for broken in ("{", '{"env": 3}'):
        with pytest.raises(BadInput, match="not plain JSON"):
            settings_for_claude("--settings", broken)

    args = ["--settings", "mine.json"]
    (tmp_path / "mine.json").write_text('{"env": {"A": "secret"}}')
    assert plan_invocation(CLAUDE, ENDPOINT, args, {}).command == [
        "claude",
        "--permission-mode",
        "default",
        *args,
    ]
    (tmp_path / ".claude.json").write_text(own)
    with pytest.raises(BadInput, match=r"\.claude\.json sets ANTHROPIC_BASE_URL"):
        plan_invocation(CLAUDE, ENDPOINT, args, {})


@pytest.mark.parametrize(
    ("args", "in_file", "permissions"),
    [
        ([], None, {"disableAutoMode": "disable", "defaultMode": "default"}),
        ([], "acceptEdits", {"disableAutoMode": "disable"}),
        (["--dangerously-skip-permissions"], None, {"disableAutoMode": "disable"}),
        (["--permission-mode=auto"], None, None),
        ([], "auto", None),
        (["--settings", '{"permissions": {"defaultMode": "auto"}}'], None, {"defaultMode": "auto"}),
    ],
)
def test_claude_stays_out_of_auto_mode_unless_the_user_chose_it(tmp_path, args, in_file, permissions):
    (tmp_path / ".claude").mkdir()
    (tmp_path / ".claude/settings.json").write_text(json.dumps({"permissions": {"defaultMode": in_file}}))
    assert settings_for_claude(*args)[0].get("permissions") == permissions


@pytest.mark.parametrize("provider", ["MANTLE", "ANTHROPIC_AWS", "A_CLOUD_OF_NEXT_YEAR"])
def test_any_provider_switch_of_claude_is_cleared_wherever_it_is_set(tmp_path, provider):
    own = {(switch := f"CLAUDE_CODE_USE_{provider}"): "1"}
    invocation = plan_invocation(CLAUDE, ENDPOINT, [], own)
    assert switch not in invocation.environment(own, KEY)
    assert switch in invocation.as_shell().splitlines()[-2].split()
    text = json.dumps({"env": own})
    assert settings_for_claude("--settings", text)[0]["env"][switch] == ""
    (tmp_path / ".claude.json").write_text(text)
    assert settings_for_claude()[0]["env"][switch] == ""
    with pytest.raises(BadInput, match=switch):
        settings_for_claude("--settings", "mine.json")


@pytest.mark.parametrize("name", ["managed-settings.json", "managed-settings.d/cloud.json"])
def test_an_administrators_provider_is_refused_since_nothing_overrules_it(tmp_path, name):
    client = replace(CLAUDE, managed_folders=(str(tmp_path),))
    (file := tmp_path / name).parent.mkdir(exist_ok=True)
    file.write_text(json.dumps({"env": {"CLAUDE_CODE_USE_VERTEX": "0", "ANTHROPIC_BASE_URL": ENDPOINT.url}}))
    assert plan_invocation(client, ENDPOINT, [], {}).command[0] == "claude"
    for variable in ("CLAUDE_CODE_USE_VERTEX", "ANTHROPIC_BASE_URL"):
        file.write_text(json.dumps({"env": {variable: "1"}}))
        with pytest.raises(BadInput, match=f"{name} sets {variable}"):
            plan_invocation(client, ENDPOINT, [], {})


@pytest.mark.parametrize("flag", ["-c {}", "-c{}", "-c={}", "--config {}", "--config={}"])
def test_the_users_flags_for_codex_join_the_nodes_and_cannot_change_the_provider(flag):
    own = [*flag.format("model_provider=openai").split(), *flag.format("web_search=live").split()]
    command = plan_invocation(CODEX, ENDPOINT, ["exec", *own, "resume", "--", "-c"], {}).command
    assert command[-4:] == ["exec", "resume", "--", "-c"]
    assert set(command[1:-4:2]) == {"-c"}
    settings = dict(setting.split("=") for setting in command[2:-4:2])
    assert (settings["model_provider"], settings["web_search"]) == ('"ds4ctl"', "live")


@pytest.mark.parametrize(
    "line", ["claude --cloud", "codex exec --remote=ws://far", "codex --oss", "pi --model openai/gpt-4o"]
)
def test_an_argument_that_leads_away_from_the_node_is_refused(line):
    name, *args = line.split()
    with pytest.raises(BadInput, match="elsewhere than to this node"):
        check_arguments(CLIENTS[name], args)
    check_arguments(CLIENTS[name], [f"Explain {line}", "--", *args])


def test_the_users_inline_config_of_opencode_is_added_to():
    variable = OPENCODE.json_variable
    own = {variable: '{"model": "a/b", "theme": "x", "provider": {"a": {}}}'}
    merged = json.loads(plan_invocation(OPENCODE, ENDPOINT, [], own).variables[variable])
    assert (merged["model"], merged["theme"], merged["provider"]["a"]) == ("ds4ctl/glm-5.3-flash", "x", {})
    assert merged["provider"]["ds4ctl"]["models"]["glm-5.3-flash"]["limit"]["context"] == 40_000
    assert (merged["enabled_providers"], merged["agent"]["build"]["model"]) == (["ds4ctl"], merged["model"])
    for broken in ("{", "[]", '{"provider": 3}'):
        with pytest.raises(BadInput, match=variable):
            plan_invocation(OPENCODE, ENDPOINT, [], {variable: broken})


def test_launch_starts_the_node_and_hands_over_to_the_client(node):
    programs = node.folder / "bin"
    programs.mkdir()
    (node.folder / "key").write_bytes(f"\ufeff{KEY}\r\n".encode())
    node.set("proxy.enabled", True)
    node.set("proxy.api_key_file", node.folder / "key")
    node.set("server.args", ["--ctx", "20000"])
    node.env["PATH"], path = str(programs), node.env["PATH"]
    assert "npm install -g @anthropic-ai/claude-code" in node.run("launch", "claude", expect=1).stderr
    (programs / "claude").write_text(STAND_IN)
    (programs / "claude").chmod(0o755)
    node.env["PATH"] = f"{programs}{os.pathsep}{path}"

    script = node.run("launch", "claude", "--print").stdout
    assert "elsewhere" in node.run("launch", "claude", "--cloud", expect=2).stderr
    assert not node.processes()
    launched = node.run("launch", "claude", "-ph", "--", "--node", "-h", "a b", expect=7)
    assert "a context of 48,000, and the node's is 20,000. It will compact" in launched.stderr
    assert "or launch pi." in launched.stderr
    assert KEY not in script + launched.stderr
    assert node.server()["state"] == "serving"

    seen = json.loads(launched.stdout)
    assert seen["umask"] == int(subprocess.check_output(["sh", "-c", "umask"]), 8)
    assert seen["args"][2:] == ["-ph", "--node", "-h", "a b"]
    by_hand = json.loads(subprocess.run(["sh", "-c", script], env=node.env, capture_output=True).stdout)
    for env in (seen["env"], by_hand["env"]):
        assert (env["ANTHROPIC_AUTH_TOKEN"], env["ANTHROPIC_BASE_URL"]) == (KEY, node.url)
        assert (env["ANTHROPIC_MODEL"], env["CLAUDE_CODE_MAX_CONTEXT_TOKENS"]) == (
            "deepseek-v4-flash",
            "20000",
        )
    assert "ds4ctl launch claude" in node.run("up").stdout


def test_the_clients_own_flags_need_no_separator_and_a_web_proxy_is_avoided_by_hand_too(node):
    node.env |= {"https_proxy": "elsewhere", "no_proxy": "intranet"}
    lines = node.run("launch", "claude", "-p", "hi there", "--print", "--model=x", "--", "--print").stdout
    assert lines.endswith("}' -p 'hi there' --model=x --print\n")
    assert "export NO_PROXY=intranet,127.0.0.1\n" in lines


def test_a_preset_gives_the_client_its_name_and_context(node):
    node.set("presets.long.ctx", 77777)
    lines = node.run("launch", "claude", "--preset", "long", "--print").stdout
    assert "ANTHROPIC_MODEL=long\n" in lines and "77777" in lines
    assert "The presets are long" in node.run("launch", "pi", "--preset", "x", "--print", expect=2).stderr


def test_a_print_that_may_be_the_clients_is_refused(node):
    for words in (["--print", "hello"], ["hello", "--print"], ["--verbose", "--print", "hello"]):
        assert "-- --print PROMPT" in node.run("launch", "claude", *words, expect=2).stderr
    assert node.run("launch", "claude", "--print", "--", "hello").stdout.endswith(" hello\n")
    assert node.run("launch", "codex", "--print", "exec").stdout.endswith(" exec\n")
