"""Kernels whose stalls are known by construction. A comment such as `# stalls: barrier` stands on the line at fault."""

import inspect
import re

import tilelang.language as T

BLOCKS = 264
WORDS = 1 << 24
_SAID = re.compile(r"# (stalls|work): (\w+)")


def dependent_loads():
    @T.prim_func
    def main(links: T.Tensor((WORDS,), "int32"), out: T.Tensor((BLOCKS, 128), "int32")):
        with T.Kernel(BLOCKS, threads=128) as block:
            thread, at, total = T.get_thread_binding(), T.alloc_var("int32", 0), T.alloc_var("int32", 0)
            at = block * 128 + thread
            for step in T.serial(128):
                at = links[at]  # stalls: global_memory
                total = total * 3 + (at ^ step)
            out[block, thread] = total

    return main


def bank_conflicts():
    @T.prim_func
    def main(x: T.Tensor((4096,), "float32"), out: T.Tensor((BLOCKS, 128), "float32")):
        with T.Kernel(BLOCKS, threads=128) as block:
            thread, total = T.get_thread_binding(), T.alloc_var("float32", 0)
            tile, value = T.alloc_shared((4096,), "float32"), T.alloc_var("float32", 0)
            T.copy(x, tile)
            for step in T.serial(512):
                value = tile[(thread * 32 + step * step) % 4096]  # stalls: shared_memory
                total = total * 0.5 + value
            out[block, thread] = total

    return main


def exponentials(steps=256):
    @T.prim_func
    def main(x: T.Tensor((4096,), "float32"), out: T.Tensor((BLOCKS, 512), "float32")):
        with T.Kernel(BLOCKS, threads=512) as block:
            thread, values = T.get_thread_binding(), T.alloc_local((8,), "float32")
            for i in T.unroll(8):
                values[i] = x[i * 512 + thread]
            for _ in T.serial(steps):
                for i in T.unroll(8):
                    values[i] = T.exp2(-values[i])  # stalls: exponential_unit
            for i in T.unroll(1, 8):
                values[0] += values[i]
            out[block, thread] = values[0]

    return main


def spills():
    """1,024 threads leave each 64 registers, for 96 values."""

    @T.prim_func
    def main(x: T.Tensor((96, 1024), "float32"), out: T.Tensor((BLOCKS, 1024), "float32")):
        with T.Kernel(BLOCKS, threads=1024) as block:
            thread, values = T.get_thread_binding(), T.alloc_local((96,), "float32")
            for i in T.unroll(96):
                values[i] = x[i, thread]
            for _ in T.serial(64):
                for i in T.unroll(96):
                    values[i] = values[i] * values[(i + 37) % 96] + 0.25  # stalls: spills
            for i in T.unroll(1, 96):
                values[0] += values[i]
            out[block, thread] = values[0]

    return main


def uneven_barrier():
    """One warp in eight has work, and the others wait for it."""

    @T.prim_func
    def main(x: T.Tensor((4096,), "float32"), out: T.Tensor((BLOCKS, 256), "float32")):
        with T.Kernel(BLOCKS, threads=256) as block:
            thread, value = T.get_thread_binding(), T.alloc_var("float32", 0)
            value = x[thread]
            for step in T.serial(64):
                for _ in T.serial(T.if_then_else(thread // 32 == step % 8, 400, 0)):
                    value = value * value + 0.25
                T.sync_threads()  # stalls: barrier
                value = value * 0.5 + 0.125
            out[block, thread] = value

    return main


def starved_consumer():
    """The producer takes a chain of loads for each value, which the consumer only adds."""

    @T.prim_func
    def main(links: T.Tensor((WORDS,), "int32"), out: T.Tensor((BLOCKS, 128), "int32")):
        with T.Kernel(BLOCKS, threads=256) as block:
            thread, value = T.get_thread_binding(), T.alloc_var("int32", 0)
            slots = T.alloc_shared((2, 128), "int32")
            full, empty = T.alloc_barrier([128] * 2), T.alloc_barrier([128] * 2)
            if thread >= 128:
                value = block * 128 + thread
                for k in T.serial(32):
                    T.mbarrier_wait_parity(empty[k % 2], (k // 2 + 1) % 2)
                    for _ in T.serial(4):
                        value = links[value]  # stalls: global_memory
                    slots[k % 2, thread - 128] = value
                    T.mbarrier_arrive(full[k % 2])
            else:
                for k in T.serial(32):
                    T.mbarrier_wait_parity(full[k % 2], k // 2 % 2)  # stalls: mbarrier
                    value = value * 3 + slots[k % 2, thread]
                    T.mbarrier_arrive(empty[k % 2])
                out[block, thread] = value

    return main


def one_to_three():
    @T.prim_func
    def main(x: T.Tensor((4096,), "float32"), out: T.Tensor((BLOCKS, 128), "float32")):
        with T.Kernel(BLOCKS, threads=128) as block:
            thread, value = T.get_thread_binding(), T.alloc_var("float32", 0)
            value = x[thread]
            for _ in T.serial(128):
                for _i in T.unroll(32):
                    value = value * value + 0.25  # work: 1
                for _i in T.unroll(96):
                    value = value * value + 0.125  # work: 3
            out[block, thread] = value

    return main


KERNELS = dependent_loads, bank_conflicts, exponentials, spills, uneven_barrier, starved_consumer, one_to_three
FAST_MATH = {"tl.enable_fast_math": True}


def arguments_of(func):
    """On the GPU: an integer tensor is a random permutation, and any other is random."""
    import torch

    tensors = []
    for buffer in (func.buffer_map[param] for param in func.params):
        shape, dtype = [int(size) for size in buffer.shape], getattr(torch, str(buffer.dtype))
        if dtype.is_floating_point:
            tensors.append(torch.rand(shape, dtype=dtype, device="cuda") / 4)
        else:
            tensors.append(torch.randperm(torch.Size(shape).numel(), dtype=dtype, device="cuda").view(shape))
    return tensors


def check(kernel, shares):
    """That the samples of one of these kernels are where its comments say."""
    lines, first = inspect.getsourcelines(kernel)
    said = [(first + at, *found.groups()) for at, text in enumerate(lines) if (found := _SAID.search(text))]
    assert said and shares.on_lines >= 0.95
    work = sum(int(what) for _, how, what in said if how == "work")
    for line, how, what in said:
        totals = (
            each.total for role in shares.roles for each in role.lines if (each.file, each.line) == (__file__, line)
        )
        (total,) = totals
        if how == "work":
            assert abs(total.share - int(what) / work) < 0.03, (line, total)
        else:
            assert total.share > 0.75 and total.reason == what and total.part(what) > 0.7, (line, total)
