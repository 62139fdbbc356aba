"""Races of a kernel's own, which its twins must not bring out."""

import re

import pytest
import tilelang
import tilelang.language as T
import torch

import tl_trace
from tests.kernels import GPU_SPIN
from tests.passes.lowering import twin
from tl_trace.data.notes.twins import EarlyRelease, MissingBarrier

UNSYNCHRONISED = {"tl.disable_thread_storage_sync": True}


def handing_over(way="racy", steps=40):
    @T.prim_func
    def main(X: T.Tensor((steps, 128), "int32"), Out: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=256, prelude=GPU_SPIN):
            total, done = T.alloc_shared((128,), "int32"), T.alloc_barrier(128)
            thread, own = T.get_thread_binding(), T.alloc_var("int32", init=0)
            if way == "written twice":
                total[thread % 128] = 0
            if thread < 128:
                for k in T.serial(steps):
                    own += X[k, thread]
                if way == "sometimes":
                    if X[0, 0] > 0:
                        total[thread] = own
                else:
                    total[thread] = own
                if way == "mbarrier":
                    T.barrier_arrive(done)
                if way == "named barrier":
                    T.sync_threads(5, 256)
                if way == "own code":
                    T.call_extern("int32", "spin", 1)
            else:
                if way == "mbarrier":
                    T.barrier_wait(done, 0)
                if way == "named barrier":
                    T.sync_threads(5, 256)
                Out[thread - 128] = total[thread - 128]

    return main


@pytest.mark.parametrize("detail", ["markers", "auto", "ops"])
def test_every_twin_orders_the_write_before_the_read_and_says_so(detail):
    source, layout = twin(handing_over(), detail=detail, config=UNSYNCHRONISED)
    steps = re.findall(r"^ +(__tlt_barrier_.*;|Out\[|.*total\)?\[.*\] = own)", source, re.MULTILINE)
    assert steps[1:] == ["__tlt_barrier_arrive(15, 256);", "__tlt_barrier_sync(15, 256);", "Out["]
    assert [(type(note), note.buffer) for note in layout.lost] == [(MissingBarrier, "total")]


@pytest.mark.parametrize("way", ["mbarrier", "named barrier", "written twice", "sometimes", "own code"])
def test_no_barrier_is_added_where_it_is_needless_or_not_sure_to_be_right(way):
    source, layout = twin(handing_over(way), config=UNSYNCHRONISED)
    assert layout.lost == () and not re.search(r"^ +__tlt_barrier_", source, re.MULTILINE)


def through_registers(steps):
    @T.prim_func
    def main(A: T.Tensor((64, 64 * steps), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            own, c = T.alloc_fragment((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for k in T.Pipelined(steps, num_stages=2):
                T.copy(A[0, 64 * k], a)
                T.copy(a, own)
                T.copy(A[0, 64 * k], b)
                T.gemm(own, b, c)
            T.copy(c, C)

    return main


@pytest.mark.parametrize("steps, detail, waits", [(8, "markers", 1), (8, "auto", 1), (2, "markers", 0)])
def test_a_stage_that_is_filled_again_is_released_only_when_its_loads_are_done(steps, detail, waits):
    source, layout = twin(through_registers(steps), detail=detail)
    assert (
        len(re.findall(r"^ +__tlt_await_reads.*\n(?: +__tlt_at.*\n)? +mbarrier.*arrive", source, re.MULTILINE)) == waits
    )
    assert [(type(note), note.buffer) for note in layout.lost] == [(EarlyRelease, "a")] * waits


@pytest.mark.gpu
def test_a_reader_that_comes_first_waits_for_the_writer():
    kernel = tilelang.compile(handing_over(), out_idx=[1], pass_configs=UNSYNCHRONISED)
    with tl_trace.capture():
        for _ in range(10):
            x = torch.randint(1000, (40, 128), dtype=torch.int32, device="cuda")
            assert torch.equal(kernel(x), x.sum(0, dtype=torch.int32))
