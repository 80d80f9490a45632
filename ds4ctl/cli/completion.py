"""Shell completion. click finds the candidates, with each parameter's `shell_complete`.

The scripts are our own: click's need bash 4.4 where macOS has 3.2, and they mishandle `--node=spa`.

A script runs `ds4ctl __complete WORDS... CURRENT`. The answer's first line is `files`, `folders` or `words`,
and each further line is a word, a tab and its description.
"""

from contextlib import suppress

import click
from click.shell_completion import ShellComplete

from ds4ctl.cli.commands import cli
from ds4ctl.cli.output import say
from ds4ctl.errors import Failed
from ds4ctl.text import one_line

_BASH = r"""
_ds4ctl() {
    local line kind current=$2 word
    COMPREPLY=()
    [[ $current == = ]] && current=
    # bash 3.2 keeps --node=spa in one word.
    [[ ${COMP_WORDS[COMP_CWORD]} == --*=* ]] && current=${COMP_WORDS[COMP_CWORD]}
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
_PATH_ANSWERS = {"file": "files", "dir": "folders"}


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


def print_candidates(words: list[str]) -> None:
    *before, current = words or [""]
    # bash 4 and later make a word of the = in --node=spark.
    before = [word for word in before if word != "="]
    offers = []
    # An unknown command or a broken config means only that there is less to offer.
    with suppress(click.UsageError, Failed, OSError):
        offers = ShellComplete(cli, {}, "ds4ctl", "").get_completions(before, current)
    if offers and offers[0].type in _PATH_ANSWERS:
        say(_PATH_ANSWERS[offers[0].type])
        return
    printable = [offer for offer in offers if offer.value == one_line(offer.value)]
    say("\n".join(["words", *(f"{offer.value}\t{one_line(offer.help or '')}" for offer in printable)]))
