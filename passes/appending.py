"""Timeline mode: each batch is appended to the writer's slot.

A warp that waits for its MMA has nothing else to do. So a loop with such a wait stores only there, and carries the
readings that follow the wait into the next iteration's batch:

    for k:  t0 = now(); mma; store(last t1, t0); wait; t1 = now(); arrive        and after the loop:  store(t1)

At the iteration's end a store would delay the next MMA, which can lock two warpgroups in step and cost 15%.
"""

import struct
from dataclasses import dataclass, replace

import tvm
from tvm import tirx

from tl_trace.passes import instructions, ir
from tl_trace.passes.batching import Batcher, Held
from tl_trace.passes.tree import Node
from tl_trace.records import VALUES_PER_RECORD, Batch

_VALUES_PER_MARK = 4  # at most: a wide clock and a wide payload


@dataclass
class _Rotation:
    """A loop's body while it is being written."""

    base: int  # where the carried values are held
    placeholder: ir.Stmt
    head: Held | None = None


class Timeline(Batcher):
    def __init__(self, root: Node, watch: bool) -> None:
        super().__init__(root, watch)
        self.batches: list[Batch] = []
        self._idle_at = {loop: wait for loop in self.opened if (wait := _last_mma_wait(loop))}
        self.opened |= {outer for wait in self._idle_at.values() for outer in wait.ancestors()}
        self._rotations: dict[Node, _Rotation] = {}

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
        return _stores(len(self.batches), held)

    def before_statement(self, node: Node, held: Held, out: list[ir.Stmt]) -> None:
        if rotation := self._rotations.get(node):
            rotation.head = held.start_anew(rotation.base)
            out.append(rotation.placeholder)

    def compound(self, node: Node, base: int, around: tuple[Node, int]) -> list[ir.Stmt]:
        if node not in self._idle_at:
            return super().compound(node, base, around)
        number = base + _VALUES_PER_MARK * sum(len(each.before) + len(each.after) for each in node.walk())
        rotation = self._rotations[self._idle_at[node]] = _Rotation(base, ir.helper("placeholder"))
        tail = Held(number + 1)
        body = ir.sequence(self.body(node, 0, tail))
        head, carried = rotation.head, len(tail.values)
        assert head is not None
        self.most_values = max(self.most_values, number + 1)

        # Four batches in a row: the first iteration's, a later one's, and what follows a loop of none or of some.
        moved = tuple(
            replace(event, clock=event.clock + carried, payload=event.payload + carried * (event.payload >= 0))
            for event in head.events
        )
        nothing = Batch(("data",) * carried, (), settled=not base)
        ends = nothing, replace(nothing, values=tuple(tail.values), events=tuple(tail.events))
        first = len(self.batches) + 1
        self.batches += [replace(end, values=(*end.values, *head.values), events=end.events + moved) for end in ends]
        self.batches += ends
        self.stored[node, 0] += self.batches[first].records
        self.stored[around] += nothing.records
        kind = ir.helper_value("int32", "held", number)
        # The assembler moves stores past MMAs and their waits, but not past a clock read.
        fence = [ir.helper("pin", number)] * (head.fresh is None)
        stores = ir.sequence(
            [*fence, *_stores(kind, tail, head), ir.helper("hold", number, first + 1), ir.helper("pin", number)]
        )
        body = ir.rewrite(body, lambda stmt: stores if stmt.same_as(rotation.placeholder) else None)
        opening = [ir.helper("hold", number, first), *(ir.helper("hold", base + at, 0) for at in range(carried))]
        return [*opening, ir.rebuilt(node.stmt, [body]), *_stores(kind + 2, tail)]


def _last_mma_wait(loop: Node) -> Node | None:
    """One that every iteration of the loop comes to."""
    if loop.kind != "loop" or any(leaf.op in instructions.EXITS for leaf in loop.leaves()):
        return None

    def waits(node: Node) -> list[Node]:
        if instructions.WAITS.get(node.op) == "mma":
            return [node]
        return [wait for child in node.children for wait in waits(child)] if node.through or node is loop else []

    return next(reversed(waits(loop)), None)


def _stores(number: int | ir.Expr, *parts: Held) -> list[ir.Stmt]:
    values = [ir.helper_value("uint32", "held", part.base + at) for part in parts for at in range(len(part.values))]
    rows = [values[at : at + VALUES_PER_RECORD] for at in range(0, len(values), VALUES_PER_RECORD)]
    stores = [ir.helper("store", record, 0 if record else number, *row) for record, row in enumerate(rows)]
    return [*stores, ir.helper("advance", len(rows))] if rows else []
