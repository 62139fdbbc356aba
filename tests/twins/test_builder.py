"""A function's twins, built for the CPU target."""

import multiprocessing
import threading
from dataclasses import replace

import pytest
import tilelang
import tilelang.language as T

from tl_trace.data.options import Options
from tl_trace.passes import instrument_kernel
from tl_trace.passes.instrument_module import AnalysedModule
from tl_trace.twins import compiled_kernels, twin_compiler
from tl_trace.twins.builder import twins_of


@pytest.fixture(autouse=True)
def cold_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TILELANG_CACHE_DIR", str(tmp_path))


@pytest.fixture
def lowerings(monkeypatch):
    made = []
    monkeypatch.setattr(twin_compiler, "AnalysedModule", lambda *given: made.append(1) or AnalysedModule(*given))
    return made


def sums(size):
    """Each test has a size of its own, since TileLang also keeps its builds in memory."""

    @T.prim_func
    def main(A: T.Tensor((16, size), "float32"), B: T.Tensor((size,), "float32")):
        with T.Kernel(1, threads=1):
            row, total = T.alloc_local((size,), "float32"), T.alloc_local((size,), "float32")
            T.clear(total)
            for k in T.serial(16):
                T.copy(A[k, :], row)
                for i in T.serial(size):
                    total[i] += row[i] * row[i]
            T.copy(total, B)

    return tilelang.compile(main, target="c")


def anew(kernel):
    """The function as another process would know it."""
    return replace(compiled_kernels.of_adapter(kernel.adapter), twins={}, builds={}, lock=threading.Lock())


def names(twin):
    return [site.name for site in twin.layouts[0].sites]


def test_one_lowering_makes_every_twin_and_no_later_run_lowers_again(lowerings):
    kernel = sums(1024)
    first, second = (twins_of(anew(kernel), Options()) for _ in range(2))
    assert len(lowerings) == 1
    for twins in first, second:
        detailed, gentle = twins.detailed
        assert names(twins.light) == []
        assert "copy A → row" in set(names(detailed)) - set(names(gentle))
        assert set(gentle.given_up[0]) == set(names(detailed)) - set(names(gentle)) and detailed.given_up[0] == ()


def test_processes_that_need_the_same_twins_at_once_build_them_once(monkeypatch):
    context, kernel, compile_twin = multiprocessing.get_context("fork"), sums(1032), twin_compiler.TwinCompiler._compile
    builds, together = context.Value("i"), context.Barrier(3)

    def counted(compiler, config):
        with builds.get_lock():
            builds.value += 1
        return compile_twin(compiler, config)

    def work():
        together.wait(60)
        assert twins_of(anew(kernel), Options(detail="markers")).light.layouts

    monkeypatch.setattr(twin_compiler.TwinCompiler, "_compile", counted)
    workers = [context.Process(target=work) for _ in range(3)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0] * 3 and builds.value == 1


def test_a_damaged_choice_is_made_again(tmp_path, lowerings):
    kernel, options = sums(1040), Options(detail="markers")
    twins_of(anew(kernel), options)
    (saved,) = (tmp_path / "tl_trace").glob("*.json")
    saved.write_text(saved.read_text()[:50])
    assert twins_of(anew(kernel), options).light.layouts and len(lowerings) == 2


def test_ops_gets_no_gentler_twin():
    kernel = sums(1048)
    assert [twin.detail for twin in twins_of(anew(kernel), Options(detail="ops")).detailed] == ["ops"]


def doubling_a_statement(monkeypatch, where):
    record = instrument_kernel.AnalysedKernel.record

    def broken(self, config):
        recorded = record(self, config)
        if where(config):
            recorded.body.append(next(leaf.stmt for leaf in self.frame.root.leaves() if leaf.op == "="))
        return recorded

    monkeypatch.setattr(instrument_kernel.AnalysedKernel, "record", broken)


def counter(step):
    @T.prim_func
    def main(Out: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=1):
            Out[0] += step

    return tilelang.compile(main, target="c")


@pytest.mark.parametrize("detail, step", [("markers", 71), ("auto", 72)])
def test_a_twin_whose_code_differs_is_refused_and_no_postproc_is_blamed(detail, step, monkeypatch):
    doubling_a_statement(monkeypatch, lambda config: config.detail == detail)
    kernel = counter(step)
    assert twins_of(anew(kernel), Options()).startswith("its twin's code differs from its own (first at `Out[0]")


def test_a_kernel_that_tilelang_would_now_make_otherwise_says_so(monkeypatch):
    kernel = counter(73)
    source = kernel.adapter.get_kernel_source(kernel_only=True).replace("+ 73", "+ 74")
    monkeypatch.setattr(kernel.adapter, "get_kernel_source", lambda kernel_only: source)
    assert "postproc" in twins_of(anew(kernel), Options(detail="markers"))


def test_an_empty_kernel_says_that_it_is():
    @T.prim_func
    def main(X: T.Tensor((1,), "float32")):
        with T.Kernel(1, threads=1):
            pass

    kernel = tilelang.compile(main, target="c")
    assert twins_of(anew(kernel), Options()) == "it does nothing, and the compiler left no code of it"
