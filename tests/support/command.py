import json
import subprocess
import sys

DS4CTL = [sys.executable, "-m", "ds4ctl"]


def ds4ctl(*args, expect=0, **options):
    """Run the real command and check its exit code."""
    result = subprocess.run(
        [*DS4CTL, *map(str, args)], capture_output=True, text=True, timeout=120, **options
    )
    assert result.returncode == expect, f"exit {result.returncode}\n{result.stdout}\n{result.stderr}"
    assert "Traceback" not in result.stderr, result.stderr
    return result


def ds4ctl_json(*args, **options):
    return json.loads(ds4ctl(*args, "--json", **options).stdout)
