"""What is remembered of how a kernel was compiled."""

import os
import runpy

import tilelang
import tilelang.language as T
import torch
import tvm
from tilelang.autotuner import AutoTuner

import tl_trace
from tests.kernels import build, counting, ints
from tests.passes.lowering import lower, since, twin
from tl_trace.passes.source_diff import differences
from tl_trace.passes.twin_config import TwinConfig
from tl_trace.twins import compiled_kernels
from tl_trace.twins.twin_compiler import executable_of

TUNED = """
import tilelang, tilelang.language as T

@tilelang.autotune(configs=[{"step": 2, "pass_configs": {"tl.disable_safe_memory_legalize": True}}])
@tilelang.jit(target="c")
def fill(size, step=1):
    @T.prim_func
    def main(X: T.Tensor((size,), "int32")):
        with T.Kernel(size, threads=1) as block:
            with T.trace("fill"):
                X[X[block]] = step
    return main
"""


def test_a_kernel_has_the_arguments_that_made_it():
    @tilelang.jit(target="c")
    def lazy(size, tile=(2, 4), dtype=T.int32, policy=T.GemmWarpPolicy.FullRow, value=lambda: 1, **more):
        @T.prim_func
        def main(X: T.Tensor((size,), dtype)):
            with T.Kernel(size, threads=1) as block:
                X[block] = value()

        return main

    @tilelang.jit(target="c")
    def eager(X, value: T.int32, blocks: int = 4):
        X: T.Tensor((4,), "int32")
        with T.Kernel(blocks, threads=1) as block:
            X[block] = value

    with tl_trace.capture(detail="markers") as trace:
        lazy(4, causal=True)(x := ints([0] * 4, "cpu"))
        eager(x, 7)
    assert [dict(kernel.arguments) for kernel in trace.data.kernels] == [
        {"size": "4", "tile": "(2, 4)", "dtype": "int32", "policy": "FullRow", "causal": "True"},
        {"blocks": "4"},
    ]


@since("0.1.14")  # for `pass_configs` in a configuration
def test_a_kernel_from_the_tuners_cache_has_a_twin_and_todays_lines(tmp_path, monkeypatch):
    timed = []
    monkeypatch.chdir(tmp_path)  # the tuner leaves a log
    monkeypatch.setattr(AutoTuner, "_benchmark_target", lambda *_, **__: (timed.append(1) or 1.0, None))
    monkeypatch.setattr(tilelang.env, "TILELANG_CACHE_DIR", str(tmp_path / "cache"))
    for moved in (0, 20):
        monkeypatch.setattr(AutoTuner, "_memory_cache", {})
        (file := tmp_path / f"tuned_{moved}.py").write_text("\n" * moved + TUNED)
        kernel = runpy.run_path(str(file))["fill"](4)
        with tl_trace.capture(detail="markers") as trace:
            kernel(ints([0] * 4, "cpu"))
        (found,), (site,) = trace.data.kernels, trace.data.sites
        assert (found.untraced_reason, found.line, site.file, site.line) == ("", 9 + moved, str(file), 10 + moved)
        assert found.arguments == (("size", "4"), ("step", "2"))
    assert len(timed) == 1


def test_a_kernel_that_cannot_be_described_still_runs(monkeypatch):
    kernel = build(counting(blocks=3), "cpu")
    monkeypatch.setattr(compiled_kernels, "kernel_places", lambda _: 1 / 0)
    with tl_trace.capture() as trace:
        kernel(out := torch.zeros(3, dtype=torch.int32))
    assert out.tolist() == [8] * 3 and trace.data.kernels[0].launch_count == 1


def test_a_kernel_that_was_compiled_in_a_group_has_its_own_code():
    def named(symbol, **sizes):
        return counting(**sizes).with_attr("global_symbol", symbol)

    one, other = named("main_gc_0"), named("main_gc_1", blocks=3)
    group, traced = lower(tvm.IRModule({"main_gc_0": one, "main_gc_1": other})), twin(one)[0]
    assert "main_gc_1_kernel" in group and differences(group, traced) == []
    assert differences(group.replace("+ 1", "+ 2"), traced) != []


def test_a_fork_in_the_middle_of_a_build_leaves_no_lock_held():
    kernel = build(counting(blocks=3), "cpu")
    compiled = compiled_kernels.of_adapter(kernel.adapter)
    with compiled.lock, compiled_kernels._lock:
        if (child := os.fork()) == 0:
            os._exit(compiled.lock.locked() or compiled_kernels._lock.locked())
    assert os.waitpid(child, 0)[1] == 0


def test_a_cuda_twins_host_stub_links_once_and_its_executables_are_known():
    func = TwinConfig("markers").applied_to(counting(5, 3))
    adapter = tilelang.JITKernel(func, target={"kind": "cuda", "arch": "sm_90a"}, execution_backend="tvm_ffi").adapter
    compiled = compiled_kernels.of_adapter(adapter)
    assert compiled_kernels.of_executable(adapter.get_exportable_executable()) is compiled is not None
    assert executable_of(adapter).main is executable_of(adapter).main
