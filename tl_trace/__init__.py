"""Shows where the time goes inside a TileLang kernel. Importing this adds `T.trace`."""

import importlib
from typing import Any

from tl_trace.activation import after_tilelang
from tl_trace.errors import TraceError
from tl_trace.version import __version__

# Imported on first use, so that reading a trace loads neither torch nor TileLang.
_HOMES = {
    "Trace": "trace",
    "load": "trace",
    "capture": "capturing",
    "profile": "capturing",
    "instrument": "capturing",
    "compare": "comparing",
}
__all__ = ["TraceError", "__version__", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tl_trace' has no attribute {name!r}")
    return getattr(importlib.import_module(f"tl_trace.{_HOMES[name]}"), name)


def _extend_tilelang() -> None:
    from tl_trace import language
    from tl_trace.passes import hook
    from tl_trace.recording import recipes

    language.install()
    hook.install()
    recipes.install()


after_tilelang(_extend_tilelang)
