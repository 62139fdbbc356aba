"""FlashInfer's way of recording, put where a twin reads its clocks.

    begin:  if (writer) store(tag, global timer);  fence          end:  fence;  if (writer) store(tag, global timer)

As in FlashInfer, all writers' nth records lie side by side, and nothing checks the buffer's end.
"""

import re

from tl_trace.records import VALUES_PER_RECORD, Layout

_RECORDER = """
struct FencedStores {
  uint2* next;
  unsigned stride, tag;
  bool writes;

  __device__ __forceinline__ FencedStores(unsigned long long address, unsigned writers, int rank) {
    unsigned writer = (blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z)) * writers + rank;
    next = (uint2*)__cvta_global_to_generic(address) + writer;
    stride = gridDim.x * gridDim.y * gridDim.z * writers;
    tag = writer << 12;
    writes = rank >= 0;
  }
  __device__ __forceinline__ void put(unsigned event) {
    if (writes) {
      unsigned ns;
      asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(ns));
      *next = make_uint2(tag | event, ns);
      next += stride;
    }
  }
  __device__ __forceinline__ void begin(unsigned range) { put(range << 2 | 2); __threadfence_block(); }
  __device__ __forceinline__ void end(unsigned range) { __threadfence_block(); put(range << 2 | 1); }
};
"""
_HELPERS = re.compile(r"// tl_trace helpers begin.*?// tl_trace helpers end", re.DOTALL)
_PARAMETERS = re.compile(r", [\w* ]+ tl_trace_\w+")


def rewrite(traced: str, layout: Layout, address: int) -> str:
    """A twin's source with the untraced kernel's parameters, recording to `address`."""
    lines = _PARAMETERS.sub("", _HELPERS.sub(lambda _: _RECORDER, traced)).splitlines()
    result = ["" if line.lstrip().startswith("__tl_") else line for line in lines]
    held_at: dict[str, int] = {}
    placed = 0
    for at, line in enumerate(lines):
        if line.lstrip().startswith("__tl_start("):
            rank = "".join(f"threadIdx.x == {thread} ? {i} : " for i, (_, thread) in enumerate(layout.writers))
            result[at] = f"FencedStores stores({address}ull, {len(layout.writers)}, {rank}-1);"
        elif hold := re.match(r"\s*__tl_hold\w*\((\d+),", line):
            held_at[hold[1]] = at
        elif store := re.match(r"\s*__tl_store\((\d+), (\d+),", line):
            record, number = map(int, store.groups())
            if number:
                batch = layout.batches[number - 1]
            for value, register in enumerate(re.findall(r"__tl_held\((\d+)\)", line), record * VALUES_PER_RECORD):
                for event in batch.events:
                    if event.clock == value:
                        result[held_at[register]] += f"stores.{event.edge}({event.spot}); "
                        placed += 1
    if not placed or placed != sum(len(batch.events) for batch in layout.batches):
        raise RuntimeError("a twin's source no longer has the form that benchmarks/peers/fenced_stores.py rewrites")
    return "\n".join(result) + "\n"
