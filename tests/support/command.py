import json
import re
import shlex
import subprocess
import sys

DS4CTL = [sys.executable, "-m", "ds4ctl"]


def ds4ctl(*args, expect=0, **options):
    """Run the real command and check its exit code. The options are those of `subprocess.run`."""
    text, pipes = options.pop("input", None), dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*DS4CTL, *map(str, args)], text=True, **pipes | options) as process:
        try:
            outputs = process.communicate(text, timeout=120)
        finally:
            process.kill()
    result = subprocess.CompletedProcess(process.args, process.returncode, *outputs)
    assert result.returncode == expect, f"exit {result.returncode}\n{result.stdout}\n{result.stderr}"
    assert "Traceback" not in result.stderr, result.stderr
    return result


def ds4ctl_json(*args, **options):
    return json.loads(ds4ctl(*args, "--json", **options).stdout)


def follow(env, output, containing):
    """Runs the command in backticks that has this text, exactly as it was printed."""
    command = next(each for each in re.findall("`([^`]+)`", output) if containing in each)
    script = f'ds4ctl() {{ {shlex.join(DS4CTL)} "$@"; }}\n{command}'
    done = subprocess.run(["bash", "-c", script], env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, f"{command}\n{done.stderr}"
    return done
