"""Parts an `if` that the compiler merged from several, where a user's range begins or ends between them.

    if c: a; b      ->      if c: a; taken = true      (marks)      if taken: b

Its parts are separate nodes while marks are placed. In the generated code they are one `if` again, with macros that
leave and re-enter it, so that the code is still that of the untraced kernel apart from recording.
"""

from dataclasses import replace

from tvm import tirx

from tl_trace.passes import ir
from tl_trace.passes.origins import Occurrence, Origin, Tags
from tl_trace.passes.tree import Node


class MergedIfs:
    def __init__(self, tags: Tags) -> None:
        self._tags = tags
        self._follows: dict[Occurrence, Occurrence] = {}  # each later part, and the first part of its `if`

    def part(self, owner: Node) -> None:
        for body in owner.bodies:
            for node in body:
                self.part(node)
            body[:] = [part for node in body for part in self._parts(node)]

    def _parts(self, node: Node) -> list[Node]:
        if node.kind != "if" or node.through or node.aside or len(node.bodies) > 1 or not (cuts := _cuts(node)):
            return [node]
        assert node.stmt is not None
        parts, starts, occurrences = [], list(cuts), [Occurrence(origin) for origin in cuts.values()]
        self._follows |= dict.fromkeys(occurrences[1:], occurrences[0])
        for start, stop, occurrence in zip(starts, [*starts[1:], None], occurrences, strict=True):
            body = node.bodies[0][start:stop]
            stmt = ir.rebuilt(node.stmt, [ir.sequence(child.stmt for child in body if not child.aside)])
            self._tags.stamp(stmt, occurrence)
            parts.append(replace(node, stmt=stmt, occurrence=occurrence, bodies=[body], before=[], after=[]))
            for child in body:
                child.parent = parts[-1]
        return parts

    def rejoined(self, stmts: list[ir.Stmt]) -> list[ir.Stmt]:
        if not self._follows:
            return stmts
        out: list[ir.Stmt] = []
        for stmt in stmts:
            if inner := ir.bodies(stmt):
                stmt = ir.rebuilt(stmt, [ir.sequence(self.rejoined(ir.items(body))) for body in inner])
            tag = self._tags.read(stmt) if isinstance(stmt, tirx.IfThenElse) else None
            if tag in self._follows:
                first = self._follows[tag]
                at, number = [self._tags.read(each) for each in out].index(first), self._tags.number(first)
                between = ir.helper("leave_if", number), *out[at + 1 :], ir.helper("reenter_if", number)
                out[at:] = [ir.rebuilt(out[at], [ir.sequence([out[at].then_case, *between, stmt.then_case])])]
            elif tag and tag in self._follows.values():
                out += [ir.helper("before_if", self._tags.number(tag)), stmt]
            else:
                out.append(stmt)
        return out


def _cuts(node: Node) -> dict[int, Origin]:
    """Where in its body each part starts, and the `if` of the source that it is; nothing if there is one part."""
    cuts: dict[int, Origin] = {}
    last, start = None, 0
    for at, child in enumerate(node.bodies[0]):
        origins = [each.origin for each in child.walk() if each.origin and not each.bodies]
        if origins and last and (ifs := _neighbours(node, last, origins[0])):
            cuts.setdefault(0, ifs[0])
            cuts[start] = ifs[1]
        last = origins[-1] if origins else last
        if origins or child.kind != "declaration":  # what the compiler declares belongs to the next statement
            start = at + 1
    return cuts


def _neighbours(node: Node, a: Origin, b: Origin) -> tuple[Origin, Origin] | None:
    """The two ifs of these statements that `node` stands for, if the user's ranges around them differ."""
    if node.origin is not None and (node.origin.kind != "if" or node.origin in {*a.parents} & {*b.parents}):
        return None
    for left, right in zip(a.parents, b.parents, strict=False):
        if left is not right:
            marked = any(not each.automatic for each in {*left.ranges} ^ {*right.ranges})
            inside = any(each.origin in (left, right) for child in node.children for each in child.walk())
            return (left, right) if marked and not inside and left.kind == right.kind == "if" else None
    return None
