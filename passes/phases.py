"""Cuts the work that no user's range holds into automatic ranges.

    copy(S, m); reduce_max; exp2; reduce_sum; wait; gemm   ->   "auto": [softmax] wait [gemm]     "ops": one each

A clock read between two statements keeps the compiler from interleaving them, so "auto" reads only where the kind
of work changes, and stays out of light loops.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tl_trace.passes import instructions
from tl_trace.passes.instances import Item
from tl_trace.passes.origins import Origin
from tl_trace.passes.tree import Node
from tl_trace.passes.work import Work, name_of_all, op_of_all

_TINY = 8  # statements; less is not worth a clock read
_HEAVY_TURN = 256  # statements in an iteration that can pay for its own ranges
_SETUP = Work("compute", "setup")


@dataclass
class Phase:
    first: int
    last: int
    nodes: list[Node]

    @property
    def leaves(self) -> list[Node]:
        return [leaf for node in self.nodes for leaf in node.leaves() if leaf.is_work]

    @property
    def name(self) -> str:
        works = works_of(self.leaves)
        loops = [node.origin for node in self.nodes if node.kind == "loop" and node.origin and not node.is_unrolled]
        name = name_of_all(works)
        return f"{loops[0].ranges[-1].marker.name}: {name}" if loops else name

    @property
    def origin(self) -> Origin | None:
        """The statement whose line stands for the phase."""
        op = op_of_all(works_of(self.leaves))
        loops = [node.origin for node in self.nodes if node.kind == "loop" and node.origin and not node.is_unrolled]
        origins = [leaf.origin for leaf in self.leaves if leaf.origin is not None]
        return next(iter(loops + [each for each in origins if each.work and each.work.op == op] + origins), None)


def works_of(leaves: Sequence[Node]) -> list[Work]:
    """What these leaves do, one entry per source statement."""
    works = {}
    for leaf in leaves:
        if leaf.origin is not None and leaf.origin.work is not None:
            work = leaf.origin.work
            by_hand = instructions.is_mma(leaf.op) and work.op != "mma"
            works[leaf.origin] = replace(work, op="mma", verb="mma") if by_hand else works.get(leaf.origin, work)
    return list(works.values()) or [_SETUP]


def is_divided(node: Node, level: str) -> bool:
    """Whether a loop or an `if` gets ranges inside it, and is not one phase."""
    leaves = node.leaves()
    origins = {leaf.origin for leaf in leaves if leaf.origin is not None}
    if node.origin is None and len(origins) < 2 and not any(n.origin and n.bodies for n in node.walk()):
        # The inside of one op, or a wait under a condition. A copy is timed only by the writer that issues it.
        elected = node.kind == "if" and not node.through and any(map(_is_bulk_copy, leaves))
        return elected or not any(leaf.is_work for leaf in leaves)
    own = () if node.origin is None else node.origin.ranges
    marked = any(o.kind == "marker" or any(not r.automatic and r not in own for r in o.ranges) for o in origins)
    if marked and node.origin is not None or any(leaf.is_wait or instructions.is_async(leaf.op) for leaf in leaves):
        return True
    works = works_of(leaves)
    if level == "ops" and any(work.tiled for work in works):
        return True
    if any(is_divided(child, level) for child in node.children if child.bodies and child.weight):
        return True
    turn = sum(child.weight for child in node.children)
    return turn >= _HEAVY_TURN and not node.is_unrolled and len({work.op for work in works}) > 1


def _is_bulk_copy(leaf: Node) -> bool:
    return leaf.op in instructions.BULK_LOADS or leaf.op in instructions.BULK_STORES


def find(row: Sequence[Item], cuts: set[int], taken: set[int], level: str) -> list[Phase]:
    """The phases of a row. None goes on past a place in `cuts`, or holds one in `taken`."""
    phases: list[Phase] = []
    current, waited = None, False
    for at, item in enumerate(row):
        node = item.node
        if at in cuts or at in taken or node.op in instructions.EXITS or (node.bodies and is_divided(node, level)):
            current = None
        waited = waited or node.is_wait
        if at in taken or (node.bodies and is_divided(node, level)) or not any(n.is_work for n in node.leaves()):
            continue
        following = Phase(at, at, [node])
        if current is not None and _joins(current, following, waited, level):
            current.last = at
            current.nodes.append(node)
        else:
            phases.append(current := following)
        waited = False
    return phases


def _joins(a: Phase, b: Phase, waited: bool, level: str) -> bool:
    last, first = ([leaf.occurrence for leaf in side if leaf.occurrence] for side in (a.leaves, b.leaves))
    if last and first and last[-1] is first[0]:  # one op, even with a barrier in it
        return True
    if waited:
        return False
    if not last or not first:  # the compiler's own
        return True
    works = works_of(a.leaves), works_of(b.leaves)
    if level == "ops" and any(work.tiled for side in works for work in side):
        return False
    ops = [{"compute" if work.op == "reduce" else work.op for work in side} for side in works]
    tiny = [sum(node.weight for node in side.nodes) < _TINY for side in (a, b)]
    apart = [any(instructions.is_async(leaf.op) for leaf in side.leaves) for side in (a, b)]
    if any(apart):  # only scalar bookkeeping may join an asynchronous op
        return not all(apart) and all(t and o == {"compute"} for t, o, s in zip(tiny, ops, apart, strict=True) if not s)
    scalar = [not any(work.tiled for work in side) for side in works]
    if any(t and (s or o == {"compute"}) for t, s, o in zip(tiny, scalar, ops, strict=True)):
        return True
    return ops[1] <= ops[0] and not ("mma" in ops[1] and not scalar[1])
