"""Remembers how each of the program's kernels was compiled, so that a twin can be compiled the same way."""

import ast
import enum
import inspect
import linecache
import numbers
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
import tvm

from tl_trace.data.model import Kernel
from tl_trace.passes.source.strip_markers import kernel_places
from tl_trace.passes.tir import ir
from tl_trace.passes.tir.spans import set_span

Arguments = tuple[tuple[str, str], ...]
_MOST_CALLS = 1024  # between a function's definition and its compile, as when a tuner defines all its candidates first


@dataclass(eq=False)
class CompiledFunction:
    func: Any
    settings: dict[str, Any]  # the keywords of `tilelang.cache.cached`
    adapter: Any  # a weak reference to the untraced build
    arguments: Arguments = ()  # as `Kernel.arguments`
    twins: dict[Any, Any] = field(default_factory=dict)  # by options: a twin, or why there is none
    builds: dict[Any, Any] = field(default_factory=dict)  # by build; a fallback may serve other options too
    lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def target(self) -> str:
        kind = self.settings["target"].kind.name
        return "cpu" if kind == "c" else kind

    @cached_property
    def kernels(self) -> list[Kernel]:
        """What is known of the function's kernels before a twin is built."""
        with suppress(Exception):  # this runs at a launch, which must go ahead
            return self._described()
        return [Kernel("", "kernel", "kernel")]

    def _described(self) -> list[Kernel]:
        func = self.func
        parameters = [func.buffer_map.get(param) for param in func.params]
        signature = ", ".join(
            f"{param.name}: {param.dtype}"
            if buffer is None
            else f"{buffer.name}: {buffer.dtype}[{', '.join(map(str, buffer.shape))}]"
            for param, buffer in zip(func.params, parameters, strict=True)
        )
        symbol = str(func.attrs["global_symbol"])
        places = kernel_places(func.body) or [("", 0)]
        return [
            Kernel(
                "",
                f"{symbol}_kernel" + f"_{index}" * bool(index),
                _function_at(file, line) or symbol,
                signature,
                file,
                line,
                arguments=self.arguments,
            )
            for index, (file, line) in enumerate(places)
        ]


def _function_at(file: str, line: int) -> str:
    """The functions and classes around a line, as in `gemm.main`."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):  # the file has been edited since
        return ""
    scopes = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.ClassDef))
    return ".".join(node.name for node in scopes if node.lineno <= line <= (node.end_lineno or 0))


_compiled_functions: "weakref.WeakKeyDictionary[Any, CompiledFunction]" = weakref.WeakKeyDictionary()
_calls: OrderedDict[ir.Stmt, Arguments] = OrderedDict()  # by the body of the function that each defined
_lock = threading.Lock()
# Gets the adapter of each build that its thread makes, as soon as nvcc is done and before the host code is linked.
on_compiled = ContextVar[Callable[[Any], None]]("on_compiled", default=lambda adapter: None)


def _renew_locks() -> None:
    """In a forked process, no thread is left to release one."""
    global _lock
    _lock = threading.Lock()
    for compiled in _compiled_functions.values():
        compiled.lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_locks)


def of_adapter(adapter: Any) -> CompiledFunction | None:
    return _compiled_functions.get(adapter)


def of_executable(executable: Any) -> CompiledFunction | None:
    """An adapter holds one from the disk cache. Others are known by their module: 0.1.12 has one for each device."""
    name, held = (
        ("rt_mod", executable.mod) if isinstance(executable, tvm.runtime.Executable) else ("executable", executable)
    )
    with _lock:
        # Not by `vars`, after which Python reads an object's attributes more slowly: 0.4 µs at each launch.
        return next(
            (each for adapter, each in _compiled_functions.items() if getattr(adapter, name, None) is held), None
        )


def remember(kernel: Any, adapter: Any) -> None:
    if adapter is not None and (func := kernel.prim_func) is not None:
        names = ("target", "target_host", "execution_backend", "pass_configs", "compile_flags")
        settings = {name: getattr(kernel, name) for name in names} | {"out_idx": list(adapter.result_idx) or None}
        with _lock:
            arguments = _calls.get(func.body, ())
            _compiled_functions[adapter] = CompiledFunction(func, settings, weakref.ref(adapter), arguments)
        on_compiled.get()(adapter)


def note_call(func: Any, call: inspect.BoundArguments) -> None:
    """Keeps the arguments from which a `@tilelang.jit` function made `func`, less those that are given at a launch."""
    call.apply_defaults()
    given = dict(call.arguments)
    for parameter in call.signature.parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            given |= given.pop(parameter.name)
    at_launch = {(func.buffer_map[each] if each in func.buffer_map else each).name for each in func.params}
    texts = ((name, _text_of(value)) for name, value in given.items() if name not in at_launch)
    with _lock:
        _calls[func.body] = tuple((name, text) for name, text in texts if text is not None)
        if len(_calls) > _MOST_CALLS:
            _calls.popitem(last=False)


def _text_of(value: Any) -> str | None:
    """None for what does not read the same in every run, such as a tensor or a function."""
    if isinstance(value, tuple | list):
        parts = [text for text in map(_text_of, value) if text is not None]
        return f"({', '.join(parts)})" if len(parts) == len(value) else None
    if isinstance(value, enum.Enum):
        return value.name
    plain = isinstance(value, numbers.Number | str | torch.dtype | tvm.ir.PrimExpr | None)
    return str(value).removeprefix("torch.") if plain else None


def note_tuned(adapter: Any, config: dict[str, Any], define: Callable[..., Any]) -> None:
    """Mends what is known of a kernel from the autotuner's cache.

    That has the lines of the run that tuned it, and lacks the settings of its own function and configuration.
    """
    compiled, config = _compiled_functions[adapter], dict(config)
    cached = compiled.func
    settings, attrs = compiled.settings, cached.attrs
    layers = attrs.get("tilelang_pass_configs"), settings["pass_configs"], config.pop("pass_configs", None)
    settings["pass_configs"] = {key: value for layer in layers for key, value in dict(layer or {}).items()}
    settings["compile_flags"] = [*attrs.get("tilelang_compile_flags", ()), *(settings["compile_flags"] or ())] or None
    for stmt in ir.walk(cached.body):  # no lines are better than wrong ones
        set_span(stmt, None)
    today = define(**config)
    compiled.arguments = _calls.get(today.body, ())
    if tvm.ir.structural_equal(today.body, cached.body, map_free_vars=True):
        compiled.func = today.with_attr("global_symbol", attrs["global_symbol"])
