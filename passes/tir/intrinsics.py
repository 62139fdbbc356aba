"""TileLang's low-level calls, sorted by what they mean for timing. Names are those of `ir.op_of`."""

from tl_trace.data.model import WaitOp

# What each wait is for; `Site.op` of a wait.
WAITS: dict[str, WaitOp] = {
    "mbarrier_wait_parity": "mbarrier",
    "ptx_wait_barrier": "mbarrier",
    "warpgroup_wait": "mma",
    "wait_wgmma": "mma",
    "ptx_wait_group": "cp.async",
    "tma_store_wait": "store",
    "tvm_storage_sync": "block",
    "syncthreads_and": "block",
    "syncthreads_or": "block",
    "syncthreads_count": "block",
    "cluster_sync": "cluster",
    "cluster_wait": "cluster",
    "sync_grid": "grid",
    "pdl_sync": "grid",
}
COMMITS = {"ptx_commit_group": "cp.async", "tma_store_arrive": "store"}
COPY_ARRIVES = {"ptx_cp_async_barrier", "ptx_cp_async_barrier_noinc"}  # arrive when earlier cp.asyncs have landed
REMOTE_ARRIVES = {"ptx_arrive_cluster_barrier"}
ARRIVES = {"ptx_arrive_barrier", "ptx_arrive_barrier_expect_tx", "tcgen05_mma_arrive", *COPY_ARRIVES, *REMOTE_ARRIVES}
BULK_LOADS = {"tma_load", "tma_load_im2col", "tma_load_multicast", "tma_load_gather4", "ptx_cp_async_bulk"}
ASYNC_LOADS = {"ptx_cp_async"}
BULK_STORES = {"tma_store", "tma_store_scatter4"}
EXITS = {"break_loop": "loop", "loop_break": "loop", "continue_loop": "loop", "thread_return": "kernel"}

# These become no instruction, or none that the writer spends time on.
FREE = {
    "",
    "assume",
    "warpgroup_fence_operand",
    "no_set_max_nreg",
    "annotate_producer_reg_dealloc",
    "annotate_consumer_reg_alloc",
}
# An instruction or two that never blocks.
BRIEF = {
    *ARRIVES,
    *COMMITS,
    "mbarrier_expect_tx",
    "named_barrier_arrive",
    "cluster_arrive",
    "cluster_arrive_relaxed",
    "pdl_trigger",
    "tcgen05_after_thread_sync",
    "tcgen05_before_thread_sync",
}


def is_synchronising(op: str) -> bool:
    """Whether the compiler adds such calls of its own accord, and finds them again by their neighbours."""
    return (
        op in WAITS or op in BRIEF or op in EXITS or "fence" in op or "max_nreg" in op or "reg_" in op or "init_b" in op
    )


def may_signal(op: str) -> bool:
    """Whether threads of another role might wait for it."""
    return op in ARRIVES | BULK_LOADS | ASYNC_LOADS or op.startswith(("named_barrier", "cluster_arrive", "atomic"))


def is_slow_arithmetic(op: str) -> bool:
    """A special function, or an exchange between lanes."""
    return op.lstrip("_").startswith(
        ("exp", "log", "tanh", "sigmoid", "erf", "pow", "sqrt", "rsqrt", "shfl", "warp_red")
    )


def is_async_mma(op: str) -> bool:
    return op.startswith(("ptx_wgmma", "ptx_tcgen05_mma"))


def is_mma(op: str) -> bool:
    return is_async_mma(op) or op.startswith("ptx_mma") or op in ("tvm_mfma", "tvm_rdna_wmma", "tvm_mma_sync")


def is_async(op: str) -> bool:
    return op in BULK_LOADS or op in ASYNC_LOADS or op in BULK_STORES or is_async_mma(op)
