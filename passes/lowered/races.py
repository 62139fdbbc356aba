"""Closes two kinds of race that a kernel wins nearly always, and that its twins would lose far more often.

One role writes a shared buffer and another reads it, with nothing to order them. A twin's stores after A's loop would
make A come second:

    role A:  loop; total[i] = x              ->    loop; total[i] = x; bar.arrive
    role B:  loop; y /= total[i]                   loop; bar.sync; y /= total[i]

A stage is released to TMA while loads from it are in flight. For how long hangs on ptxas's schedule:

    copy(stage, registers); arrive(empty)    ->    copy(stage, registers); wait for the loads; arrive(empty)
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
from tvm import tirx

from tl_trace.data.model import Array
from tl_trace.data.notes.twins import EarlyRelease, MissingBarrier
from tl_trace.passes.lowered.barriers import barrier_id
from tl_trace.passes.lowered.thread_masks import ThreadMasks
from tl_trace.passes.lowered.tree import Node, edited
from tl_trace.passes.tir import intrinsics, ir
from tl_trace.passes.tir.helper_calls import helper

ADDED = "added barrier"  # the op of such a node
_SPARE_BARRIERS = 15, 14  # TileLang numbers its own from 0


class Handoff(NamedTuple):
    """Its statements run exactly once in each thread that comes to them."""

    buffer: str
    write: Node
    reads: list[Node]  # the first of each group of threads


def with_barriers(root: Node, masks: ThreadMasks) -> tuple[Node, tuple[MissingBarrier, ...]]:
    numbers = {barrier_id(leaf) for leaf in root.leaves()}
    spare = [number for number in _SPARE_BARRIERS if number not in numbers]
    edits: dict[Node, list[Node]] = {}
    notes, writing, reading = [], np.zeros(masks.count, bool), np.zeros(masks.count, bool)
    for number, (buffer, write, reads) in zip(spare, _Finder(root, masks).handoffs(), strict=False):
        writing, reading = writing | masks.at[write], reading | _threads(masks, reads)
        if (writing & reading).any():  # two roles might wait for each other
            break
        count = int(_threads(masks, [write, *reads]).sum())
        edits.setdefault(write, [write]).append(_call("barrier_arrive", number, count))
        for read in reads:
            edits.setdefault(read, [read]).insert(0, _call("barrier_sync", number, count))
        written, used = (next(leaf.origin for leaf in node.leaves() if leaf.origin) for node in (write, reads[0]))
        notes.append(MissingBarrier(buffer, written.file, written.line, used.line))
    return edited(root, edits) if edits else root, tuple(notes)


def with_waits(body: list[ir.Stmt], releases: Collection[Node]) -> list[ir.Stmt]:
    def waiting(stmt: ir.Stmt) -> ir.Stmt | None:
        early = any(stmt.same_as(release.stmt) for release in releases)
        return ir.sequence([helper("await_reads"), stmt]) if early else None

    return [ir.rewrite(stmt, waiting) for stmt in body] if releases else body


def note_of(copy: Node) -> EarlyRelease:
    assert copy.origin is not None and copy.work is not None
    return EarlyRelease(copy.work.reads[0], copy.origin.file, copy.origin.line)


class _Finder:
    def __init__(self, root: Node, masks: ThreadMasks) -> None:
        self._masks, self._leaves = masks, [leaf for leaf in root.leaves() if leaf.kind == "leaf"]

    def handoffs(self) -> Iterator[Handoff]:
        if self._masks.warp_size != 32 or any(map(_hides_its_order, self._leaves)):
            return
        writes, reads = defaultdict(list), defaultdict(list)
        for leaf in self._leaves:
            for buffer in leaf.work.shared_writes if leaf.work else ():
                writes[buffer].append(leaf)
            for buffer in leaf.work.shared_reads if leaf.work else ():
                reads[buffer].append(leaf)
        for buffer, own in writes.items():
            # With one statement that writes it, no reader can have meant an earlier value.
            if len(tops := {self._statement_of(leaf) for leaf in own}) != 1 or not self._is_unsignalled(*tops):
                continue
            (write,), firsts = tops, list[Node]()
            for leaf in reads[buffer]:
                if not (self._masks.at[leaf] & _threads(self._masks, [write, *firsts])).any():
                    firsts.append(self._statement_of(leaf))
            apart = sum(self._masks.at[node].astype(int) for node in (write, *firsts))
            if firsts and np.max(apart) == 1 and all(map(self._is_unsignalled, firsts)):
                yield Handoff(buffer, write, firsts)

    def _statement_of(self, leaf: Node) -> Node:
        """All that the leaf's source statement became, as far as that is one node."""
        while leaf.parent and {each.origin for each in leaf.parent.leaves()} <= {leaf.leaves()[0].origin, None}:
            if leaf.parent.origin is not None and leaf.parent.origin.kind != "inner":
                break
            leaf = leaf.parent
        return leaf

    def _is_unsignalled(self, node: Node) -> bool:
        """Whether whole warps run it exactly once, and from there on tell no other thread how far they are."""
        masks, own = self._masks, self._masks.at[node]
        by_thread = (each.kind == "scope" or (each.kind == "if" and self._splits(each)) for each in node.ancestors())
        if not (all(by_thread) and masks.by_whole_warps(node)):
            return False
        later = self._leaves[self._leaves.index(next(leaf for leaf in node.leaves() if leaf.kind == "leaf")) :]
        return not any(self._signals(leaf, own) for leaf in later if masks.meet(leaf, node))

    def _splits(self, branch: Node) -> bool:
        taken, other = self._masks.sides[branch]
        return not (taken & other).any()

    def _signals(self, leaf: Node, own: Array) -> bool:
        if (number := barrier_id(leaf)) is not None:
            same = [other for other in self._leaves if barrier_id(other) == number]
            return bool((_threads(self._masks, same) & ~own).any())
        calls = [ir.op_of(call) for call in ir.find(leaf.stmt, tirx.Call)]
        return intrinsics.WAITS.get(leaf.op) in ("block", "cluster", "grid") or any(map(intrinsics.may_signal, calls))


def _hides_its_order(leaf: Node) -> bool:
    """The user's own CUDA code may synchronise or write, and a thread that returns would not come to a barrier."""
    externs = [call for call in ir.find(leaf.stmt, tirx.Call) if ir.op_of(call) == "call_extern"]
    numbered = leaf.op == "named_barrier_arrive" or (leaf.op == "tvm_storage_sync" and len(leaf.stmt.value.args) > 1)
    return (
        leaf.op == "thread_return"
        or (numbered and barrier_id(leaf) is None)
        or not all(call.args[0].value.startswith("tl::") for call in externs)
    )


def _threads(masks: ThreadMasks, nodes: list[Node]) -> Array:
    return np.logical_or.reduce([masks.at[node] for node in nodes])


def _call(name: str, *args: int) -> Node:
    return Node("declaration", helper(name, *args), None, None, op=ADDED)
