"""Timeline mode: each batch is appended to the writer's slot.

Even one store in an iteration can hold up the next MMA, and lock two warpgroups in step. But all lanes of a warp read
the same clock. So in an innermost loop, lane n keeps the batch of iteration n, and the warp stores 32 at a time:

    for k:  t0 = now() if lane == k % 32 else t0;  ...;  if k % 32 == 31: every lane stores its batch
"""

import struct

import tvm
from tvm import tirx

from tl_trace.passes import ir
from tl_trace.passes.batching import Batcher, Held
from tl_trace.passes.build import Build
from tl_trace.passes.threads import Threads
from tl_trace.passes.tree import Node
from tl_trace.records import VALUES_PER_RECORD, Batch

_LANES = 32
_FEWEST_TURNS = 4


class Timeline(Batcher):
    def __init__(self, root: Node, build: Build, threads: Threads, writers: list[int]) -> None:
        super().__init__(root, build)
        self.batches: list[Batch] = []
        self._threads = threads
        leaders = threads.warp_size == _LANES and all(thread % _LANES == 0 for thread in writers)
        self._by_lanes = leaders and not build.frugal

    def payload(self, held: Held, payload: ir.Expr | None, out: list[ir.Stmt]) -> dict[str, object]:
        if payload is None:
            return {}
        if isinstance(payload, tirx.FloatImm):
            return {"dtype": "float32", "constant": struct.unpack("I", struct.pack("f", payload.value))[0]}
        if isinstance(payload, tirx.IntImm):
            return {"dtype": str(payload.dtype), "constant": payload.value}
        place = next((at for known, at in held.payloads if tvm.ir.structural_equal(known, payload)), None)
        if place is None:
            place = self.hold(held, "data", payload, out)
            if not ir.find(payload, tirx.BufferLoad | tirx.Call):  # it cannot change within the batch
                held.payloads.append((payload, place))
        return {"dtype": str(payload.dtype), "payload": place}

    def store(self, held: Held) -> list[ir.Stmt]:
        self.batches.append(Batch(tuple(held.values), tuple(held.events), settled=not held.base))
        return [*_stores(len(self.batches), held), ir.helper("advance", self.batches[-1].records)]

    def compound(self, node: Node, base: int) -> list[ir.Stmt]:
        if self._may_use_lanes(node):
            made, stored = len(self.batches), self.stored.copy()
            if stmts := self._loop_by_lanes(node, base):
                return stmts
            self.batches, self.stored = self.batches[:made], stored
        return super().compound(node, base)

    def _may_use_lanes(self, node: Node) -> bool:
        if not self._by_lanes or node.kind != "loop" or node.aside or (node.turns or _FEWEST_TURNS) < _FEWEST_TURNS:
            return False
        inside = [each for child in node.children for each in child.walk()]
        payloads = [mark.payload for each in inside for mark in (*each.before, *each.after) if mark.payload is not None]
        return (
            not any(map(self.needs_empty_hands, inside))
            and self._threads.by_whole_warps(node.children[0])
            and all(payload.dtype != "int64" and self._threads.same_in_each_warp(payload) for payload in payloads)
        )

    def _loop_by_lanes(self, node: Node, base: int) -> list[ir.Stmt]:
        """Nothing if the body's batch turns out too large, or is not the same in all lanes."""
        held = Held(base + 2, lanes=base)  # the lane's number and the turn are held first
        body = self.body(node, 0, held)
        readers = all(map(self._threads.by_whole_warps, held.readers.values()))
        if not 0 < len(held.values) <= self.most_held(node) or "wide" in held.values or not readers:
            return []
        self.batches.append(batch := Batch(tuple(held.values), tuple(held.events), settled=not base))
        self.stored[node, 0] += batch.records

        def flush(at_least: int) -> list[ir.Stmt]:
            opening, closing = (ir.helper(f"lanes_{end}", base, batch.records, at_least) for end in ("begin", "end"))
            return [opening, *_stores(len(self.batches), held), closing]

        full = flush(_LANES) if node.turns is None or node.turns > _LANES else []
        rest = [] if full and node.turns is not None and node.turns % _LANES == 0 else flush(1)
        zeros = [ir.helper("hold", held.base + at, 0) for at in range(len(held.values))]
        loop = ir.rebuilt(node.stmt, [ir.sequence([*body, ir.helper("next_lane", base), *full])])
        return [ir.helper("first_lane", base), *zeros, loop, *rest]


def _stores(number: int, held: Held) -> list[ir.Stmt]:
    values = [ir.helper_value("uint32", "held", held.base + at) for at in range(len(held.values))]
    rows = [values[at : at + VALUES_PER_RECORD] for at in range(0, len(values), VALUES_PER_RECORD)]
    return [ir.helper("store", record, 0 if record else number, *row) for record, row in enumerate(rows)]
