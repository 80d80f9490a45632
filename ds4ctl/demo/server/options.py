"""The command line. Like ds4-server's, it is read left to right and the first problem ends the run."""

import sys
from typing import NoReturn

from . import log

_HELP = {
    "runtime": """\
  -m, --model FILE       Any whole GGUF file; its weights are never read (ds4flash.gguf)
  -c, --ctx N            Longest conversation, in tokens (32768)
  -n, --tokens N         Longest reply when a request sets no limit (393216)
  --chdir DIR            Change to DIR before opening anything
  --backend NAME         Also --metal, --cuda, --rocm, --cpu; changes only the log
  --trace FILE           Created empty""",
    "api": """\
  --host ADDRESS         IPv4 address to serve on (127.0.0.1)
  --port N               Port to serve on (8000)
  --batched-session N    Accepted; requests still run one at a time""",
    "kv-cache": """\
  --kv-disk-dir DIR                       Keep checkpoints here, as sparse files
  --kv-disk-space-mb N                    Their budget in MiB (4096)
  --kv-cache-min-tokens N                 Shortest checkpoint (512)
  --kv-cache-cold-max-tokens N            Longest prompt saved on first sight, 0 for none (30000)
  --kv-cache-continued-interval-tokens N  Spacing of saves along a conversation, 0 for none (10000)
  --kv-cache-boundary-trim-tokens N       Left off the end of a first save (32)
  --kv-cache-boundary-align-tokens N      Saves are rounded to this (2048)
  --kv-cache-reject-different-quant       Ignore checkpoints of another quantisation""",
    "distributed": """\
  --role coordinator|worker   A worker opens no port
  --layers A:B                Accepted
  --listen HOST PORT          Accepted; nothing is opened
  --coordinator HOST PORT     Named in a worker's log; nothing is contacted""",
}
# flag: (attribute, least value)
_NUMBERS = {
    "-c": ("ctx", 1),
    "--ctx": ("ctx", 1),
    "-n": ("reply_limit", 1),
    "--tokens": ("reply_limit", 1),
    "--port": ("port", 1),
    "--kv-disk-space-mb": ("budget_mib", 1),
    "--kv-cache-min-tokens": ("min_tokens", 1),
    "--kv-cache-cold-max-tokens": ("cold_max", 0),
    "--kv-cache-continued-interval-tokens": ("continued", 0),
    "--kv-cache-boundary-trim-tokens": ("trim", 0),
    "--kv-cache-boundary-align-tokens": ("align", 0),
}
_TEXTS = {
    "-m": "model",
    "--model": "model",
    "--host": "host",
    "--chdir": "chdir",
    "--trace": "trace",
    "--kv-disk-dir": "cache_dir",
}
_CHOICES = {"--backend": ("metal", "cuda", "rocm", "cpu"), "--role": ("coordinator", "worker")}
_IGNORED_NUMBERS = {"-t", "--threads", "--batched-session", "--mtp-draft", "--power", "--prefill-chunk"}
_IGNORED_TEXTS = {"--layers", "--mtp", "--mtp-margin", "--gpu-vram", "--gpu-devices"}
_IGNORED_SWITCHES = {"--cors", "--debug", "--quality", "--ssd-streaming", "--warm-weights"}
_LATE_TEXTS = {"--mtp-model", "--vision"}
_LATE_SWITCHES = {"--mtp", "--dspark", "--mtp-timing", "--mtp-exact-sampling"}


class Options:
    model = "ds4flash.gguf"
    ctx = 32768
    reply_limit = 393216
    host = "127.0.0.1"
    port = 8000
    chdir = ""
    trace = ""
    backend = ""
    role = ""
    listen = ""
    coordinator = ""
    cache_dir = ""
    budget_mib = 4096
    min_tokens = 512
    cold_max = 30000
    continued = 10000
    trim = 32
    align = 2048
    reject_other_quant = False
    given: tuple[str, ...] = ()
    """The flags on the command line."""


def usage(topic: str = "all") -> str:
    sections = [f"{name}\n{flags}" for name, flags in _HELP.items() if topic == name or topic not in _HELP]
    heading = "ds4-server (simulated): behaves like the real server, but runs no model."
    return "\n\n".join([heading, "Usage: ds4-server [options]", *sections]) + "\n"


def _refuse(message: str, details: str = "") -> NoReturn:
    log.server(message)
    sys.stderr.write(details)
    raise SystemExit(2)


def _value(flag: str, rest: list[str]) -> str:
    if not rest:
        _refuse(f"missing value for {flag}")
    return rest.pop(0)


def _number(flag: str, rest: list[str], least: int = 1) -> int:
    text = _value(flag, rest)
    if not (text.isascii() and text.isdigit() and len(text) < 20 and least <= int(text) < 2**31):
        _refuse(f"invalid value for {flag}: {text}")
    return int(text)


def parse(arguments: list[str], is_late: bool = False) -> Options:
    options, rest = Options(), list(arguments)
    while rest:
        flag = rest.pop(0)
        options.given += (flag,)
        if is_late and flag in _LATE_SWITCHES:
            continue
        if flag in ("-h", "--help"):
            sys.stdout.write(usage(*rest[:1]))
            raise SystemExit(0)
        if flag in _NUMBERS:
            name, least = _NUMBERS[flag]
            setattr(options, name, _number(flag, rest, least))
        elif flag in _TEXTS:
            setattr(options, _TEXTS[flag], _value(flag, rest))
        elif flag in _CHOICES:
            if (choice := _value(flag, rest)) not in _CHOICES[flag]:
                _refuse(f"invalid {flag} value: {choice}")
            setattr(options, flag[2:], choice)
        elif flag in ("--metal", "--cuda", "--rocm", "--cpu"):
            options.backend = flag[2:]
        elif flag in ("--listen", "--coordinator"):
            if getattr(options, flag[2:]):
                _refuse(f"specify {flag} only once")
            setattr(options, flag[2:], f"{_value(flag, rest)}:{_number(flag, rest)}")
        elif flag == "--kv-cache-reject-different-quant":
            options.reject_other_quant = True
        elif flag in _IGNORED_NUMBERS:
            _number(flag, rest)
        elif flag in _IGNORED_TEXTS or (is_late and flag in _LATE_TEXTS):
            _value(flag, rest)
        elif flag not in _IGNORED_SWITCHES:
            _refuse(f"unknown option: {flag}", usage())
    if 0 < options.cold_max < options.min_tokens:
        _refuse("--kv-cache-cold-max-tokens must be 0 or >= --kv-cache-min-tokens")
    if options.role == "worker" and not options.coordinator:
        _refuse("--role worker requires --coordinator HOST PORT")
    return options
