"""A range is named and classed by what takes its time."""

import contextlib

import pytest
import tilelang.language as T

from tests.kernels import counting
from tests.passes.lowering import twin
from tl_trace.passes.tir import ir
from tl_trace.passes.tir.spans import set_span

ONE_WARP = {"tl.disable_thread_storage_sync": True}


def router(shuffles, explicit=False, marked=False):
    @T.prim_func
    def main(X: T.Tensor((64, 256), "float32"), Out: T.Tensor((64, 32), "int32")):
        with T.Kernel(64, threads=32) as row:
            lane, tile = T.get_thread_binding(), T.alloc_shared((256,), "float32")
            best, ahead = T.alloc_var("float32"), T.alloc_var("int32", init=0)
            with T.trace("route") if marked else contextlib.nullcontext():
                T.copy(X[row, 0], tile)
                T.sync_warp()
                best = tile[lane]
                for other in T.unroll(shuffles, explicit=explicit):
                    ahead += T.if_then_else(T.shfl_sync(best, other % 32) > best, 1, 0)
            Out[row, lane] = ahead

    return [site for site in twin(main, detail="auto", config=ONE_WARP)[1].sites if site.kind == "range"]


@pytest.mark.parametrize("explicit", [False, True])
def test_shuffles_after_a_small_copy_are_a_range_of_their_own(explicit):
    load, rest = router(32, explicit)[:2]
    assert (load.name, load.op, rest.op) == ("copy X → tile", "load", "compute") and "ahead" in rest.name


@pytest.mark.parametrize(("shuffles", "op"), [(2, "load"), (32, "mixed"), (128, "compute")])
def test_a_users_range_is_classed_by_the_larger_part(shuffles, op):
    assert [site.op for site in router(shuffles, marked=True) if site.name == "route"] == [op]


def test_a_slight_loop_does_not_name_the_copy_that_it_joins():
    @T.prim_func
    def main(X: T.Tensor((4096,), "float32"), Out: T.Tensor((32,), "float32")):
        with T.Kernel(1, threads=32):
            tile, total = T.alloc_shared((4096,), "float32"), T.alloc_var("float32", init=0)
            T.copy(X, tile)
            for i in T.serial(4):
                total += tile[i]
            T.sync_threads()
            Out[T.get_thread_binding()] = total

    assert twin(main, detail="auto", config=ONE_WARP)[1].sites[0].name == "copy X → tile"


@pytest.mark.parametrize(
    "function, named",
    [("load16", ("load X → own", "load")), ("store16", ("store X → X", "store")), ("f", ("call X", "mixed"))],
)
def test_a_function_that_gets_an_address_is_not_taken_to_store(function, named):
    @T.prim_func
    def main(X: T.Tensor((128,), "float32")):
        with T.Kernel(1, threads=32):
            own = T.alloc_local((4,), "float32")
            T.call_extern("handle", function, T.address_of(own[0]), T.address_of(X[4 * T.get_thread_binding()]))

    assert [(site.name, site.op) for site in twin(main, detail="auto")[1].sites] == [named]


def test_a_kernel_without_lines_says_how_to_get_them():
    func = counting()
    assert twin(func)[1].lost == ()
    for stmt in ir.walk(func.body):
        set_span(stmt, None)
    assert "Import tl_trace before" in str(*twin(func)[1].lost)
