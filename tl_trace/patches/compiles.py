"""Patches of TileLang's compiler: markers leave every kernel, and how each kernel was compiled is remembered."""

import gc
from contextlib import ExitStack, suppress
from typing import Any

from tilelang.autotuner.tuner import AutoTuner
from tilelang.backend.pass_pipeline import PassPipeline
from tilelang.jit import JITImpl
from tilelang.jit.kernel import JITKernel

from tl_trace.passes import hook
from tl_trace.patches.attributes import patched
from tl_trace.twins import compiled_kernels


def install(patches: ExitStack) -> None:
    """What only serves a later trace may fail: the kernel is then not traced, or with less said of it."""
    lower, get_tir, load_result = PassPipeline.lower, JITImpl.get_tir, AutoTuner._load_result_from_disk

    def lower_hooked(pipeline: Any, mod: Any, target: Any) -> Any:
        return hook.lower(lambda changed: lower(pipeline, changed, target), mod, target)

    def get_tir_noted(jit: Any, /, *args: Any, **kwargs: Any) -> Any:
        func = get_tir(jit, *args, **kwargs)
        with suppress(Exception):
            compiled_kernels.note_call(func, jit.signature.bind_partial(*args, **kwargs))
        return func

    def load_result_noted(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        result = load_result(tuner, *args, **kwargs)
        with suppress(Exception):
            if result is not None:
                compiled_kernels.note_tuned(result.kernel.adapter, result.config, tuner.jit_elaborate or tuner.fn)
        return result

    def remember(kernel: Any) -> None:
        with suppress(Exception):
            compiled_kernels.remember(kernel, kernel.adapter)

    def set_noted(kernel: Any, name: str, value: Any) -> None:
        object.__setattr__(kernel, name, value)
        if name == "adapter":
            remember(kernel)

    for owner, name, replacement in (
        (PassPipeline, "lower", lower_hooked),
        (JITImpl, "get_tir", get_tir_noted),
        (AutoTuner, "_load_result_from_disk", load_result_noted),
        (JITKernel, "__setattr__", set_noted),
    ):
        patches.enter_context(patched(owner, name, replacement))
    for each in gc.get_referrers(JITKernel):  # those compiled before tl_trace was imported
        if type(each) is JITKernel:
            remember(each)
