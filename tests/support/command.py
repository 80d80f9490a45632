import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from tests.support import warm

DS4CTL = [sys.executable, "-m", "ds4ctl"]


def ds4ctl(*args, expect=0, **options):
    """Run the real command and check its exit code. The options are those of `subprocess.run`."""
    arguments, env = [*map(str, args)], options.pop("env", os.environ)
    if options.keys() <= {"cwd", "input"} and warm.can_fork(env):
        result = _run_fork(arguments, env, **options)
    else:
        command = [*DS4CTL, *arguments]
        result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120, **options)
    assert result.returncode == expect, f"exit {result.returncode}\n{result.stdout}\n{result.stderr}"
    assert "Traceback" not in result.stderr, result.stderr
    return result


def _run_fork(arguments, env, cwd=None, input=None):
    def feed(descriptor):
        with suppress(BrokenPipeError), open(descriptor, "w") as pipe:
            pipe.write(input or "")

    def drain(descriptor):
        with open(descriptor) as pipe:
            return pipe.read()

    (stdin, to_stdin), (from_stdout, stdout), (from_stderr, stderr) = os.pipe(), os.pipe(), os.pipe()
    with ThreadPoolExecutor(3) as pool, warm.Fork(arguments, env, (stdin, stdout, stderr), cwd) as fork:
        for descriptor in (stdin, stdout, stderr):
            os.close(descriptor)
        pool.submit(feed, to_stdin)
        outputs = pool.submit(drain, from_stdout), pool.submit(drain, from_stderr)
        try:
            return subprocess.CompletedProcess(
                arguments, fork.wait(120), *(each.result() for each in outputs)
            )
        finally:
            fork.kill()


def ds4ctl_json(*args, **options):
    return json.loads(ds4ctl(*args, "--json", **options).stdout)


def follow(env, output, containing):
    """Runs the command in backticks that has this text, exactly as it was printed."""
    command = next(each for each in re.findall("`([^`]+)`", output) if containing in each)
    script = f'ds4ctl() {{ {shlex.join(DS4CTL)} "$@"; }}\n{command}'
    done = subprocess.run(["bash", "-c", script], env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, f"{command}\n{done.stderr}"
    return done
