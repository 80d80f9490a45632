"""The entry point: turns every ending into a message and an exit code.

Until `main` runs, Ctrl-C is Python's to report, so the top of this file imports only what is already loaded.
"""

import io
import os
import sys

_INTERRUPTED = 130


def main() -> None:
    try:
        _leave_ascii_locale()
        _prepare_streams()
        _exit(_run())
    except BaseException as error:
        if not _is_interrupt(error):
            raise
        _exit(_INTERRUPTED, "Interrupted.")


def _run() -> int:
    import click

    from ds4ctl.cli.commands import dispatch
    from ds4ctl.cli.output import note
    from ds4ctl.errors import Failed, error_line
    from ds4ctl.privacy import write_privately

    write_privately()
    sys.excepthook = _print_traceback
    try:
        code = dispatch(sys.argv[1:])
        sys.stdout.flush()
        return code
    except click.ClickException as error:
        shown = io.StringIO()
        error.show(shown)
        note(shown.getvalue().rstrip("\n"))
        return error.exit_code
    except (click.Abort, EOFError):
        raise KeyboardInterrupt from None
    except Failed as error:
        note(error_line(error))
        return error.exit_code
    except OSError as error:
        if isinstance(error, BrokenPipeError) and _reader_has_left():
            return 0
        where = f"{error.filename}: " if error.filename else ""
        note(error_line(Failed(f"{where}{error.strerror or error}.")))
        return Failed.exit_code


def _print_traceback(_kind: object, error: BaseException, _frames: object) -> None:
    import traceback

    from ds4ctl.text import plain

    sys.stderr.write(plain("".join(traceback.format_exception(error))))


def _leave_ascii_locale() -> None:
    """In ASCII, Python cannot name a path with an accent, and would not know its own server's command."""
    if sys.getfilesystemencoding() == "ascii":
        os.environ.setdefault("PYTHONIOENCODING", "ascii:surrogateescape")  # The terminal stays as it is.
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])


def _prepare_streams() -> None:
    # A socket could be given a closed standard descriptor. Opened in this order, each gets its own number.
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode, encoding="utf-8"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")


def _reader_has_left() -> bool:
    """A reader that leaves, as `| head` does, is no failure. A broken socket is a failure."""
    import select

    poll = select.poll()
    poll.register(1, select.POLLOUT)
    return any(events & (select.POLLHUP | select.POLLERR) for _, events in poll.poll(0))


def _is_interrupt(error: BaseException | None) -> bool:
    """In the middle of an import, Ctrl-C can come out as the cause of an ImportError or a RuntimeError."""
    while error and not isinstance(error, KeyboardInterrupt | SystemExit):
        error = error.__context__
    return isinstance(error, KeyboardInterrupt)


def _exit(code: int, message: str = "") -> None:
    import signal

    # There is nothing left to tidy, so Ctrl-C may now end the process outright.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, lambda *_: os._exit(_INTERRUPTED))
    for stream, text in ((sys.stdout, ""), (sys.stderr, message and f"{message}\n")):
        try:
            if stream:
                stream.write(text)
                stream.flush()
        except OSError:
            # Spare Python's own last flush the same error, which would replace the exit code.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(code)
