"""Running Python and `tl-trace` in a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def command(folder, *words, **environment):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path} | environment
    return subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True, timeout=400)


def python(folder, *words, **environment):
    return command(folder, sys.executable, *words, **environment)


def tl_trace_command(folder, *words, **environment):
    return python(folder, "-m", "tl_trace", *words, **environment)
