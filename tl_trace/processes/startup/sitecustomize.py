"""Python runs this at the start of each process below `tl-trace run`, which puts this folder first on PYTHONPATH.

Where that is dropped, tl_trace.pth puts it on the path. It loads only the top of tl_trace, which needs nothing but the
standard library, and waits for TileLang's import.
"""

import atexit
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable

_HERE = os.path.dirname(os.path.abspath(__file__))
_OLDEST_PYTHON = (3, 11)
_SETTINGS = os.environ.get("TL_TRACE_RUN")
_at_exit: "list" = []


def _start(module: str, function: str, on_error: "Callable[[str], None]") -> None:
    try:
        getattr(importlib.import_module(f"tl_trace.processes.{module}"), function)(_at_exit)
    except Exception as error:  # such as a Python that lacks pyarrow
        on_error(repr(error))


def _tell_unreported(why: str) -> None:
    sys.stderr.write(f"tl-trace: this Python prints no report, so use `tl-trace report` for what was saved: {why}\n")


def _tell_missed(why: str) -> None:
    import contextlib
    import json

    sys.stderr.write(f"tl-trace: process {os.getpid()} is not traced: {why}\n")
    with contextlib.suppress(OSError):  # see run_folder.py
        open(os.path.join(json.loads(_SETTINGS or "")["missed"], str(os.getpid())), "w").close()


class _OldPython:
    def find_spec(self, name: str, *_: object) -> None:
        if name == "tilelang.jit":  # once, and not where TileLang is only looked for
            _tell_missed("tl_trace needs Python {}.{}".format(*_OLDEST_PYTHON))


def _load(name: str, path: "list[str]") -> None:
    spec = importlib.machinery.PathFinder.find_spec(name, path)
    if spec is not None and spec.loader is not None:
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])


sys.path[:] = [entry for entry in sys.path if entry != _HERE]
if _SETTINGS and sys.version_info < _OLDEST_PYTHON:
    sys.meta_path.insert(0, _OldPython())
elif _SETTINGS and "tl_trace.processes.child_commands" not in sys.modules:  # isolated.py may run this a second time
    if "tl_trace" not in sys.modules:  # the copy that `run` uses, wherever this Python would look
        _load("tl_trace", [os.path.normpath(os.path.join(_HERE, "..", "..", ".."))])
    _commands = importlib.import_module("tl_trace.processes.child_commands")
    _commands.pass_on(_SETTINGS)
    _hook = importlib.import_module("tl_trace.patches.import_hook")
    _hook.after_import("tilelang", lambda: _start("lifetime", "follow_worker", _tell_missed))
    atexit.register(lambda: [end() for end in _at_exit])  # now, so that it runs after all of the program's
    if f'"{_commands.identity()}"' in _SETTINGS:
        _start("after_exec", "report_at_exit", _tell_unreported)
if __name__ == "sitecustomize":
    _load("sitecustomize", sys.path)  # the one that this file hides
