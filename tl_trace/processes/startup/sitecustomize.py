"""Python runs this at the start of each process below `tl-trace run`, which puts this folder first on PYTHONPATH.

It loads only the top of tl_trace, which needs nothing but the standard library, and waits for TileLang's import.
"""

import atexit
import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_OLDEST_PYTHON = (3, 11)
_at_exit: "list" = []


def _follow() -> None:
    try:
        importlib.import_module("tl_trace.processes.lifetime").follow_worker(_at_exit)
    except Exception as error:  # such as a Python that lacks pyarrow
        sys.stderr.write(f"tl-trace: process {os.getpid()} is not traced: {error!r}\n")


def _load(name: str, path: "list[str]") -> None:
    spec = importlib.machinery.PathFinder.find_spec(name, path)
    if spec is not None and spec.loader is not None:
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])


sys.path[:] = [entry for entry in sys.path if entry != _HERE]
if sys.version_info >= _OLDEST_PYTHON:
    if "tl_trace" not in sys.modules:  # the copy that `run` uses, wherever this Python would look
        _load("tl_trace", [os.path.normpath(os.path.join(_HERE, "..", "..", ".."))])
    importlib.import_module("tl_trace.patches.import_hook").after_tilelang(_follow)
    atexit.register(lambda: [end() for end in _at_exit])  # now, so that it runs after all of the program's
_load("sitecustomize", sys.path)  # the one that this file hides
