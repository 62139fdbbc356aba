"""Reads a kernel's waits and arrives: what each wait guards, and which role ends it.

producer:  full[k % 2] <- tma_load(As)      consumer:  wait(full[k % 2])    "wait for As", ended by the producer
           wait(empty[k % 2])                          arrive(empty[k % 2]) "wait for room in As", by the consumer
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import tvm
from tvm import tirx

from tl_trace.data.model import Site
from tl_trace.passes.lowered.roles import Team
from tl_trace.passes.lowered.tree import Node
from tl_trace.passes.tir import intrinsics, ir

_MOST_BARRIERS = 1 << 16
_MANY_LOADS = 16  # of each thread; a queue of fewer drains long before a refill can land
_PLAIN_NAMES = {
    "mma": "wait for MMA",
    "cp.async": "wait for cp.async",
    "store": "wait for TMA store",
    "block": "block barrier",
    "cluster": "cluster barrier",
    "grid": "grid barrier",
}


@dataclass(eq=False)
class BarrierRing:
    """The mbarriers of one array that are used one after another."""

    name: str
    low: int
    high: int
    users: list[Node] = field(default_factory=list)

    @property
    def channel(self) -> str:
        return f"{self.name}[{self.low}:{self.high + 1}]"


def barrier_id(leaf: Node) -> int | None:
    """The number of the block barrier that a leaf waits or arrives at, if it gives one that is constant."""
    at = {"tvm_storage_sync": 1, "named_barrier_arrive": 0}.get(leaf.op)
    return None if at is None or at >= len(leaf.stmt.value.args) else ir.constant(leaf.stmt.value.args[at])


class Barriers:
    def __init__(self, root: Node, team: Team) -> None:
        self._team, self._roles, self._masks = team, team.roles, team.masks
        self._leaves = [leaf for leaf in root.leaves() if leaf.kind == "leaf"]
        self._order = {leaf: position for position, leaf in enumerate(self._leaves)}
        self._rings: dict[Node, BarrierRing] = {}
        arrays = [node.stmt.buffer for node in root.top.walk() if isinstance(node.stmt, tirx.AllocBuffer)]
        self._sizes = {array.data: size for array in arrays if array.shape and (size := ir.constant(array.shape[0]))}
        uses = [(*use, leaf) for leaf in self._leaves if (use := self._barrier_of(leaf))]
        ring = None
        for name, low, high, leaf in sorted(uses, key=lambda use: use[:3]):
            if ring is None or ring.name != name or low > ring.high:
                ring = BarrierRing(name, low, high)
            ring.high = max(ring.high, high)
            ring.users.append(leaf)
            self._rings[leaf] = ring

    def _barrier_of(self, leaf: Node) -> tuple[str, int, int] | None:
        if not (intrinsics.WAITS.get(leaf.op) == "mbarrier" or leaf.op in intrinsics.ARRIVES | intrinsics.BULK_LOADS):
            return None
        for part in ir.find(leaf.stmt, tirx.BufferLoad | tirx.Call):
            if isinstance(part, tirx.BufferLoad):
                data, index = part.buffer.data, part.indices[0]
            elif ir.op_of(part) == "tvm_access_ptr" and isinstance(part.args[1], tirx.Var):
                data, index = part.args[1], part.args[2]
            else:
                continue
            if "barrier" in str(getattr(data.type_annotation, "storage_scope", "")):
                low, high = self._bounds(index, leaf)
                return str(data.name), low, min(high, self._sizes.get(data, _MOST_BARRIERS) - 1)
        return None

    def _bounds(self, index: ir.Expr, leaf: Node) -> tuple[int, int]:
        if (values := self._masks.evaluate(index)) is not None and self._masks.at[leaf].any():
            return int(values[self._masks.at[leaf]].min()), int(values[self._masks.at[leaf]].max())
        analyzer = tvm.arith.Analyzer()
        for outer in reversed(list(leaf.ancestors())):
            if isinstance(outer.stmt, tirx.For):
                analyzer.bind(outer.stmt.loop_var, tvm.ir.Range.from_min_extent(outer.stmt.min, outer.stmt.extent))
        bound = analyzer.const_int_bound(ir.inlined(index, self._masks.values))
        return max(bound.min_value, 0), bound.max_value

    def _following(self, leaf: Node, step: int = 1) -> Iterator[Node]:
        """The leaves that `leaf`'s threads come to next, or with step -1 came from."""
        at = self._order[leaf]
        others = self._leaves[at + 1 :] if step > 0 else reversed(self._leaves[:at])
        return (other for other in others if self._masks.meet(other, leaf))

    def _until_wait(self, leaf: Node, step: int = 1) -> Iterator[Node]:
        for other in self._following(leaf, step):
            if intrinsics.WAITS.get(other.op) == "mbarrier":
                return
            yield other

    def _loaded_by(self, leaves: Any) -> str:
        works = [leaf.work for leaf in leaves if leaf.work]
        return ", ".join(
            dict.fromkeys(name for work in works if work.op == "load" and work.tiled for name in work.writes)
        )

    def _filled(self, ring: BarrierRing) -> str:
        """The buffers whose loads complete this ring."""
        loads = [user for user in ring.users if user.op in intrinsics.BULK_LOADS]
        for user in ring.users:
            if user.op in intrinsics.COPY_ARRIVES or (
                user.op == "ptx_arrive_barrier" and not loads and self._only_loads(user)
            ):
                loads += self._until_wait(user, -1)
        return self._loaded_by(sorted(loads, key=self._order.__getitem__))

    def _only_loads(self, leaf: Node) -> bool:
        return any(
            role.name.startswith("producer") and self._masks.at[leaf][role.threads].any() for role in self._roles
        )

    def _freed(self, ring: BarrierRing) -> str:
        """The buffers that are loaded once this ring's waits are over."""
        waits = [user for user in ring.users if user.is_wait and self._only_loads(user)]
        return self._loaded_by(leaf for wait in waits for leaf in self._until_wait(wait))

    def early_releases(self) -> dict[Node, Node]:
        """Each arrive that lets a bulk load overwrite a stage which a copy into registers may still be reading.

        Nothing uses the copy's result before the arrive, so nothing waits for its loads.
        """
        found = {}
        for leaf, ring in self._rings.items():
            copy = next((other for other in self._following(leaf, -1) if not other.is_free), leaf)
            if (
                leaf.op == "ptx_arrive_barrier"
                and copy.op == "="
                and copy.work
                and copy.work.verb == "copy"
                and copy.runs >= _MANY_LOADS * leaf.runs
            ):
                waits = [user for user in ring.users if user.is_wait and user.runs > ring.high - ring.low + 1]
                loads = [load for wait in waits for load in self._until_wait(wait) if load.op in intrinsics.BULK_LOADS]
                if any(load.work and set(load.work.shared_writes) & set(copy.work.shared_reads) for load in loads):
                    found[leaf] = copy
        return found

    def _roles_at(self, leaves: list[Node]) -> tuple[str, ...]:
        return tuple(
            role.name for role in self._roles if any(self._masks.at[leaf][role.threads].any() for leaf in leaves)
        )

    def place_of(self, leaf: Node, step: int = 1) -> dict[str, Any]:
        """A leaf's source line; for one that the compiler made, that of the statement which it serves."""
        for other in (leaf, *self._following(leaf, step), *self._following(leaf, -step)):
            if other.origin is not None:
                return {"file": other.origin.file, "line": other.origin.line}
        return {}

    def wait(self, leaf: Node) -> Site:
        op, args = intrinsics.WAITS[leaf.op], leaf.stmt.value.args
        more: dict[str, Any] = {"kind": "wait", "automatic": True, **self.place_of(leaf)}
        if ring := self._rings.get(leaf):
            signals = [user for user in ring.users if not user.is_wait]
            more |= {
                "waits_for": self._roles_at(signals),
                "depth": ring.high - ring.low + 1,
                "channel": self._channel(ring),
            }
            if buffer := self._filled(ring):
                return Site("", f"wait for {buffer}", op="data", buffer=buffer, **more)
            if buffer := self._freed(ring):
                return Site("", f"wait for room in {buffer}", op="space", buffer=buffer, **more)
            own_mma = any(signal.op == "tcgen05_mma_arrive" and self._masks.meet(signal, leaf) for signal in signals)
            return Site("", f"wait on {self._label(ring)}", op="mma" if own_mma else op, **more)
        name = "wait for the previous kernel" if leaf.op == "pdl_sync" else _PLAIN_NAMES.get(op, "wait on an mbarrier")
        if op in intrinsics.COMMITS.values():
            pending = ir.constant(args[0]) if args else 0
            more |= {} if pending is None else {"channel": op, "depth": pending}
            if op == "cp.async":
                more["buffer"] = self._awaited_copies(leaf)
                name = f"wait for {more['buffer'] or 'cp.async'}" + (f" ({pending} pending)" if pending else "")
        elif op == "mma" and leaf.work and leaf.work.writes:
            more["buffer"] = leaf.work.writes[0]
            name = f"wait for gemm → {more['buffer']}"
        elif op == "block" and len(self._roles) > 1:
            more["waits_for"] = self._roles_at([leaf, *self._same_barrier(leaf)])
        return Site("", name, op=op, **more)

    def _awaited_copies(self, wait: Node) -> str:
        """The buffers that cp.async fills and the next work reads; failing that, all that it fills."""
        filled = self._loaded_by(leaf for leaf in self._leaves if leaf.op in intrinsics.ASYNC_LOADS)
        user = next((leaf.work for leaf in self._following(wait) if leaf.is_work and leaf.origin), None)
        return ", ".join(name for name in filled.split(", ") if user and name in user.reads) or filled

    def _same_barrier(self, leaf: Node) -> list[Node]:
        """Other uses of a numbered block barrier."""
        number = barrier_id(leaf)
        return [other for other in self._leaves if number is not None and barrier_id(other) == number]

    def _label(self, ring: BarrierRing) -> str:
        several = any(other.name == ring.name and other is not ring for other in self._rings.values())
        return ring.name if not several else f"{ring.name}[{ring.low}]" if ring.low == ring.high else ring.channel

    def _channel(self, ring: BarrierRing) -> str:
        """Spans are linked within a block, so not on a ring that other blocks signal."""
        remote = any(user.op in intrinsics.REMOTE_ARRIVES or "multicast" in user.op for user in ring.users)
        return "" if remote else ring.channel

    def arrive(self, leaf: Node) -> Site | None:
        """The instant for a commit, or for an arrive that is more than a load's bookkeeping."""
        more: dict[str, Any] = {"kind": "arrive", "nested": False, "automatic": True, **self.place_of(leaf, -1)}
        if channel := intrinsics.COMMITS.get(leaf.op):
            waited = any(intrinsics.WAITS.get(other.op) == channel for other in self._leaves)
            return Site("", "commit", channel=channel, **more) if waited else None
        ring = self._rings.get(leaf) if leaf.op in intrinsics.ARRIVES else None
        if ring is None or not self._channel(ring) or any(user.op in intrinsics.BULK_LOADS for user in ring.users):
            return None
        freed = "" if self._filled(ring) else self._freed(ring)
        name = f"release {freed}" if freed else f"arrive on {self._label(ring)}"
        return Site("", name, buffer=freed, channel=ring.channel, **more)

    def channel_of_copies(self, leaves: list[Node], around: Node) -> str:
        """The channel on which these leaves' asynchronous copies complete, if there is just one.

        `around` is where the range that holds them begins.
        """
        channels = set()
        recorders = [thread for thread in self._team.writers if self._masks.at[around][thread]]
        for leaf in leaves:
            if intrinsics.is_async(leaf.op) and not self._masks.at[leaf][recorders].all():
                return ""  # some who record the range do not issue the copy
            if leaf.op in intrinsics.BULK_LOADS:
                channels.add(self._channel(self._rings[leaf]) if leaf in self._rings else "")
            elif leaf.op in intrinsics.BULK_STORES:
                channels.add("store")
            elif leaf.op in intrinsics.ASYNC_LOADS:
                arrive = next((each for each in self._until_wait(leaf) if each.op in intrinsics.COPY_ARRIVES), None)
                channels.add(self._channel(self._rings[arrive]) if arrive in self._rings else "cp.async")
        return channels.pop() if len(channels) == 1 else ""
