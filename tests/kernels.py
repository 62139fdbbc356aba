"""Small kernels whose spans are known, for the CPU target and the GPU alike."""

import tilelang
import tilelang.language as T
import torch

import tl_trace

GPU_SPIN = r"""
__device__ __forceinline__ int spin(long long ns) {
  unsigned long long start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)); while ((long long)(now - start) < ns);
  return 0;
}
"""
CPU_SPIN = r"""
#include <chrono>
extern "C" int spin(long ns) {
  auto end = std::chrono::steady_clock::now() + std::chrono::nanoseconds(ns);
  while (std::chrono::steady_clock::now() < end) {}
  return 0;
}
"""


def spin(ns):
    return T.call_extern("int32", "spin", T.cast(ns, "int64"))


def build(func, device, **options):
    return tilelang.compile(func, target="c" if device == "cpu" else "cuda", **options)


def traced(func, *args, **options):
    """The trace of one launch, on the device that its first argument is on."""
    kernel = build(func, args[0].device.type)
    with tl_trace.capture(**{"detail": "markers"} | options) as trace:
        kernel(*args)
    assert not trace.data.kernels[0].untraced_reason, trace.data.kernels[0].untraced_reason
    return trace


def rows(trace, name=None, **equal):
    """Spans as dictionaries, in the order of time."""
    equal |= {} if name is None else {"name": name}
    found = [row for row in trace.spans.to_pylist() if all(row[key] == value for key, value in equal.items())]
    return sorted(found, key=lambda row: (row["launch"], row["block"], row["warp"], row["start_ns"]))


def payloads(trace, name, **equal):
    return [row["payload"] for row in rows(trace, name, **equal)]


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def counting(blocks=4, turns=8):
    """Each block counts to `turns`, with a range around each step."""

    @T.prim_func
    def count(Out: T.Tensor((blocks,), "int32")):
        with T.Kernel(blocks, threads=32) as block:
            total = T.alloc_var("int32", init=0)
            for i in T.serial(turns):
                with T.trace("step", payload=i):
                    total += 1
            Out[block] = total

    return count


def data_dependent(blocks=1):
    """Block b takes Turns[b] steps, of one record each."""

    @T.prim_func
    def steps(Turns: T.Tensor((blocks,), "int32"), Out: T.Tensor((blocks,), "int32")):
        with T.Kernel(blocks, threads=32) as block:
            total = T.alloc_var("int32", init=0)
            for i in T.serial(Turns[block]):
                with T.trace("step", payload=i):
                    total += i
            Out[block] = total

    return steps


def chained(ns):
    """The second kernel starts early, by programmatic launch, and waits while the first spins for `ns`."""

    @T.prim_func
    def main(Out: T.Tensor((2,), "int32")):
        with T.Kernel(1, threads=32, prelude=GPU_SPIN):
            T.pdl_trigger()
            spin(ns)
            Out[0] = 1
        with T.Kernel(1, threads=32):
            T.pdl_sync()
            Out[1] = Out[0] + 1

    return main
