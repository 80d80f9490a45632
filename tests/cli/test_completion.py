import os
import pty
import select
import shlex
import shutil
import subprocess

import pytest

from ds4ctl.cli.completion import print_candidates
from ds4ctl.config.edit import set_setting
from tests.support.command import DS4CTL
from tests.support.soak import variants
from tests.support.waiting import until

CHECKPOINT = "12e3f6" + "0" * 34 + ".kv"


@pytest.fixture(autouse=True)
def configured(isolated, tmp_path, monkeypatch):
    for folder in ("home", "kv", "bin"):
        (tmp_path / folder).mkdir()
    (tmp_path / "home/config.toml").write_text(
        f'[server]\nmodel = "m.gguf"\n[cache]\ndir = "{tmp_path}/kv"\n[nodes.spark]\nhome = "/spark"\n'
    )
    (tmp_path / "kv" / CHECKPOINT).touch()
    (tmp_path / "server.log").touch()
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def offered(capsys):
    def complete(line):
        print_candidates(line.split(" "))
        kind, *rows = capsys.readouterr().out.splitlines()
        return [row.partition("\t")[0] for row in rows] if kind == "words" else kind

    return complete


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("sta", ["start", "status"]),
        ("war", []),
        ("service ", ["install", "print", "uninstall"]),
        ("--home home cache s", ["show", "simulate", "stats"]),
        ("update --ch", ["--check"]),
        ("status --node ", ["local", "spark"]),
        ("status --node=s", ["spark"]),
        ("status --node = s", ["spark"]),
        ("fleet update --skip s", ["spark"]),
        ("config get server.p", ["server.port", "server.preset"]),
        ("config set nodes.spark.u", ["nodes.spark.url"]),
        ("config set cache.policy ", ["lineage", "server"]),
        ("config set server.model ", "files"),
        ("init --backend cu", ["cuda", "cuda-spark"]),
        ("events -k evi", ["eviction"]),
        ("cache simulate --policy l", ["lineage", "lru"]),
        ("cache keep abc 12", [CHECKPOINT]),
        ("--home nowhere cache show --dir kv ", [CHECKPOINT]),
        ("--node spark cache show ", []),
        ("report --json ", "files"),
        ("report server.log ", []),
        ("prompt count - --model ", "files"),
        ("cache ls --dir ", "folders"),
        ("nonsense ", []),
        ("route ", "files"),
        ("cache diff ./", "files"),
    ],
)
def test_what_is_offered(offered, line, expected):
    found = offered(line)
    assert (found if isinstance(found, str) else sorted(found)) == expected


@pytest.mark.parametrize("key", ["cache.policy", "routing.strategy", "build.backend"])
def test_offered_values_are_valid(offered, key, tmp_path):
    values = offered(f"config set {key} ")
    assert values
    for value in values:
        set_setting(tmp_path / "home/config.toml", key, value)


def test_a_broken_config_still_has_its_keys_completed(offered, tmp_path):
    (tmp_path / "home/config.toml").write_text("[server")
    assert offered("config unset cache.b") == ["cache.budget"]
    assert offered("status --node s") == []


LINES = {
    "ds4ctl rollb": "rollback",
    "ds4ctl status --node=spa": "--node=spark",
    "ds4ctl config set cache.policy lin": "lineage",
    "ds4ctl report ser": "server.log",
    "ds4ctl cache ls --dir k": "kv",
}


@pytest.fixture
def installed(tmp_path, monkeypatch):
    program = tmp_path / "bin/ds4ctl"
    program.write_text(f'#!/bin/sh\nexec {shlex.join(DS4CTL)} "$@"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")


@pytest.mark.parametrize("argv", variants(["zsh", "-f", "-i"], ["bash", "--norc", "-i"]), ids=["zsh", "bash"])
def test_the_tab_key_completes(argv, installed, tmp_path):
    if not shutil.which(argv[0]):
        pytest.skip(f"needs {argv[0]}")
    ours, theirs = pty.openpty()
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    env = os.environ | {"TERM": "dumb", "PS1": "ready> "}
    with subprocess.Popen(argv, **streams, env=env, start_new_session=True) as shell:

        def enter(keys):
            screen = bytearray()

            def prompted_again():
                while select.select([ours], [], [], 0)[0]:
                    screen.extend(os.read(ours, 4096))
                return b"ready> " in screen.partition(b"done-2")[2]

            os.write(ours, f"{keys}; echo done-$((1+1))\n".encode())
            until(prompted_again, f"the shell to take {keys!r}")

        try:
            enter(f'bindkey -e; eval "$(ds4ctl completion {argv[0]})"')
            for line, expected in LINES.items():
                # Ctrl-A and Ctrl-E wrap the completed line in an echo.
                enter(f"{line}\t\x01echo \x05 >line")
                assert (tmp_path / "line").read_text().split()[-1].rstrip("/") == expected
        finally:
            shell.kill()
            os.close(ours)
            os.close(theirs)


def test_bash_completes_when_it_keeps_a_flag_and_its_value_in_one_word(installed):
    """bash 3.2 calls the function in this way."""
    script = """
        eval "$(ds4ctl completion bash)"
        COMP_WORDS=(ds4ctl status --node=spa) COMP_CWORD=2
        _ds4ctl ds4ctl spa status
        echo "${COMPREPLY[@]}"
    """
    assert subprocess.run(["bash", "-c", script], capture_output=True, text=True).stdout == "spark\n"


@pytest.mark.skipif(not shutil.which("fish"), reason="needs fish")
def test_fish_completes(installed):
    script = "ds4ctl completion fish | source; for line in $argv; complete -C $line; end"
    result = subprocess.run(["fish", "--no-config", "-c", script, *LINES], capture_output=True, text=True)
    assert [row.partition("\t")[0].rstrip("/") for row in result.stdout.splitlines()] == list(LINES.values())
    assert not result.stderr
