"""Shell completion. The scripts are our own because click's needs bash 4.4, and macOS has 3.2.

A script runs `ds4ctl __complete WORDS... CURRENT`. The answer's first line is `files`, `folders` or `words`,
and each further line is a word, a tab and its description.
"""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import click

from ds4ctl.cli.commands import SUMMARIES, cli
from ds4ctl.cli.output import say
from ds4ctl.errors import Failed
from ds4ctl.home import Home
from ds4ctl.text import one_line

_BASH = r"""
_ds4ctl() {
    local line kind current=$2 word
    COMPREPLY=()
    [[ $current == = ]] && current=
    {
        read -r kind
        while IFS= read -r line; do
            printf -v word %q "${line%%$'\t'*}"
            COMPREPLY[${#COMPREPLY[@]}]=$word
        done
    } <<<"$(ds4ctl __complete "${COMP_WORDS[@]:1:COMP_CWORD-1}" "$current" 2>/dev/null)"
    # bash 3.2 has no compopt, and offers files whenever there is nothing else.
    case $kind in
        words) compopt +o default 2>/dev/null ;;
        folders) compopt +o default -o dirnames 2>/dev/null ;;
    esac
    return 0
}
complete -o default -F _ds4ctl ds4ctl
"""
_ZSH = r"""
#compdef ds4ctl
_ds4ctl() {
    local -a answer described
    local line
    answer=("${(@f)$(ds4ctl __complete "${(@Q)words[2,CURRENT-1]}" "${(Q)PREFIX}" 2>/dev/null)}")
    compset -P 1 '--[^=]#='
    case $answer[1] in
        files) _files ;;
        folders) _files -/ ;;
        words)
            for line in "${(@)answer[2,-1]}"; do
                described+=("${${${line//:/\\:}%$'\t'}/$'\t'/:}")
            done
            _describe -V ds4ctl described ;;
    esac
}
if [[ $zsh_eval_context[-1] == loadautofunc ]]; then
    _ds4ctl "$@"
else
    (( $+functions[compdef] )) || { autoload -Uz compinit && compinit }
    compdef _ds4ctl ds4ctl
fi
"""
_FISH = r"""
function __ds4ctl_complete
    set -l current (commandline -ct)
    set -l before (commandline -opc)
    set -e before[1]
    set -l answer (ds4ctl __complete $before "$current" 2>/dev/null)
    set -l flag (string match -r -- '^--[^=]*=' "$current")
    set -l value (string replace -r -- '^--[^=]*=' '' "$current")
    switch "$answer[1]"
        case files
            printf '%s\n' "$flag"(__fish_complete_path "$value")
        case folders
            printf '%s\n' "$flag"(__fish_complete_directories "$value")
        case words
            set -e answer[1]
            printf '%s\n' "$flag"$answer
    end
end
complete --command ds4ctl --erase
complete --command ds4ctl --no-files --keep-order --arguments '(__ds4ctl_complete)'
"""
_SCRIPTS = {"bash": _BASH, "zsh": _ZSH, "fish": _FISH}

# By the parameter's name, or for `config set` by the setting's.
_FILES = ("model", "log", "file", "request", "workload", "server.model")
_FOLDERS = ("home", "directory", "checkout", "cache_dir", "repo", "source.checkout", "cache.dir")
_CHECKPOINTS = ("name", "names", "a", "b")


@click.command()
@click.argument("shell", type=click.Choice(list(_SCRIPTS)))
def completion(shell: str) -> None:
    """Print the completion script for a shell.

    It completes commands, options, settings, node names, checkpoints and files.

    \b
    Example:
      eval "$(ds4ctl completion bash)"    # in ~/.bashrc
      eval "$(ds4ctl completion zsh)"     # in ~/.zshrc
      ds4ctl completion fish > ~/.config/fish/completions/ds4ctl.fish
    """
    say(_SCRIPTS[shell].strip())


@dataclass
class _Typed:
    """What the words before the cursor amount to."""

    context: click.Context
    arguments: list[str] = field(default_factory=list)
    options: dict[str, str] = field(default_factory=dict)
    awaiting: click.Option | None = None

    @property
    def offered(self) -> list[click.Option]:
        parameters = self.context.command.get_params(self.context)
        return [p for p in parameters if isinstance(p, click.Option) and not p.hidden]

    def take(self, word: str) -> None:
        command = self.context.command
        flag, joined, value = word.partition("=")
        if self.awaiting:
            # bash makes a word of the = in --node=spark.
            if word != "=":
                self.options[self.awaiting.name or ""], self.awaiting = word, None
        elif word.startswith("-") and word != "-":
            self.awaiting = next((o for o in self.offered if flag in o.opts and not o.is_flag), None)
            if joined and self.awaiting:
                self.take(value)
        elif isinstance(command, click.Group) and (inner := command.get_command(self.context, word)):
            self.context = click.Context(inner, self.context, word, **inner.context_settings)
        else:
            self.arguments.append(word)

    def next_argument(self) -> click.Argument | None:
        wanted = [p for p in self.context.command.params if isinstance(p, click.Argument)]
        if len(self.arguments) < len(wanted):
            return wanted[len(self.arguments)]
        return wanted[-1] if wanted and wanted[-1].nargs == -1 else None


def print_candidates(words: list[str]) -> None:
    *before, current = words or [""]
    if current.startswith("--") and "=" in current:
        flag, _, current = current.partition("=")
        before.append(flag)
    typed = _Typed(click.Context(cli, **cli.context_settings))
    for word in before:
        typed.take(word)
    found: str | Mapping[str, str] = {}
    # A missing or broken config means only that there is less to offer.
    with suppress(Failed, OSError):
        found = _candidates(typed, current)
    if isinstance(found, str):
        say(found)
        return
    matches = (word for word in found if word.startswith(current) and word == one_line(word))
    say("\n".join(["words", *(f"{word}\t{one_line(found[word])}" for word in matches)]))


def _candidates(typed: _Typed, current: str) -> str | Mapping[str, str]:
    command = typed.context.command
    if not typed.awaiting and current.startswith("-"):
        return {flag: option.help or "" for option in typed.offered for flag in option.opts}
    if not typed.awaiting and isinstance(command, click.Group):
        inner = {name: c.get_short_help_str(70) for name, c in command.commands.items() if not c.hidden}
        return {} if typed.arguments else SUMMARIES if command is cli else inner
    parameter = typed.awaiting or typed.next_argument()
    if parameter is None:
        return {}
    name = typed.arguments[0] if parameter.name == "value" else parameter.name or ""
    if name in _FOLDERS:
        return "folders"
    if name in _FILES or (name in ("a", "b") and "/" in current):
        return "files"
    values = parameter.type.choices if isinstance(parameter.type, click.Choice) else _values(name, typed)
    return dict.fromkeys(map(str, values), "")


def _values(name: str, typed: _Typed) -> Iterable[str]:
    from ds4ctl.config.load import load_config
    from ds4ctl.config.schema import SETTINGS as NAMES
    from ds4ctl.config.schema import split_key, value_type_of
    from ds4ctl.config.settings import BACKENDS

    home = Home.find(typed.options.get("home"))
    if name == "backend":
        return BACKENDS
    if name == "policies":
        from ds4ctl.cache.simulation.simulator import POLICIES

        return POLICIES
    if name in ("node", "skip"):
        return ["local", *(n for n, node in load_config(home.config).nodes.items() if not node.vllm_events)]
    if name == "key":
        keys = [key for key in NAMES if ".NAME." not in key]
        with suppress(Failed):
            config = load_config(home.config)
            for section, entries in (("models.", config.models), ("nodes.", config.nodes)):
                keys += [
                    k.replace("NAME", entry) for entry in entries for k in NAMES if k.startswith(section)
                ]
        return keys
    if name in _CHECKPOINTS and typed.options.get("node", "local") == "local":
        directory = typed.options.get("directory") or _own_cache(home)
        names = os.listdir(os.path.expanduser(directory)) if directory else []
        return sorted(name for name in names if name.endswith(".kv"))
    kind = value_type_of(split_key(name))
    return kind.choices if kind else ()


def _own_cache(home: Home) -> Path | None:
    """From files alone: a daemon that hangs must not hang the shell."""
    from ds4ctl.config.load import load_config
    from ds4ctl.server.state_file import SavedState

    cache = load_config(home.config).cache
    launch = SavedState.load(home.record).launch
    return launch.scope(cache).directory if launch and launch.flags.cache_dir else cache.dir
