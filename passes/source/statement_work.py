"""Says what a source statement does, in the words of an automatic range's name."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tvm import tirx

from tl_trace.data.model import RangeOp
from tl_trace.passes.tir import ir

_READ, _WRITE = 1, 2
_COPIES = ("copy", "tma_copy", "async_copy", "im2col", "c2d_im2col")
_MOST_NAMES = 3
LATENCY = 32  # statements that take about as long as one trip to global memory
_DWARFS = 8


@dataclass(frozen=True)
class StatementWork:
    op: RangeOp
    verb: str
    reads: tuple[str, ...] = ()  # what the name shows of its inputs
    writes: tuple[str, ...] = ()
    tiled: bool = False  # a tile op or a parallel loop, not a scalar statement
    exponential: bool = False
    into_registers: bool = False  # a plain load, whose latency falls on the first use of what it loads
    uses: tuple[str, ...] = ()  # all the buffers that it reads
    shared_reads: tuple[str, ...] = field(default=(), compare=False)  # by allocation, whatever view is used
    shared_writes: tuple[str, ...] = field(default=(), compare=False)
    effort: int = field(default=0, compare=False)  # in the range at hand: roughly, the statements that a thread runs


def describe(stmt: ir.Stmt) -> StatementWork:
    reads, writes = accesses(stmt)
    read, written = (
        _names(each.data for each in side if each.scope().startswith("shared")) for side in (reads, writes)
    )
    return replace(_named(stmt, reads, writes), uses=_names(reads), shared_reads=read, shared_writes=written)


def _named(stmt: ir.Stmt, reads: list[Any], writes: list[Any]) -> StatementWork:
    calls = ir.find(stmt, tirx.Call)
    op = ir.call_of(stmt)
    tiled = op.startswith("tileop.") or ir.is_elementwise(stmt)
    verb = op.removeprefix("tileop.") if op.startswith("tileop.") else ""
    if "gemm" in verb:
        return StatementWork("mma", "gemm", _names(reads[:2]), _names(writes[:1]), tiled)
    if verb.startswith(("reduce", "finalize_reducer", "cum")) and verb != "reducer_init":
        kind = (
            [f"_{arg.value}" for arg in stmt.value.args if isinstance(arg, tirx.StringImm)] if verb == "reduce" else []
        )
        inputs = [buffer for buffer in reads if not any(map(buffer.same_as, writes))]
        return StatementWork(
            "reduce", verb.removesuffix("_v2") + "".join(kind[:1]), _names(inputs), _names(writes), tiled
        )
    exponential = any(ir.op_of(call).lstrip("_") in ("exp", "exp2") for call in calls)
    loaded, stored = ([buffer for buffer in side if buffer.scope() == "global"] for side in (reads, writes))
    if verb in _COPIES:
        plain = bool(loaded and writes) and writes[0].scope() == "local.fragment" and writes[0].dtype == loaded[0].dtype
        kind_of_copy: RangeOp = "store" if stored else "load" if loaded else "compute"
        return StatementWork(kind_of_copy, "copy", _names(reads[:1]), _names(writes[:1]), tiled, into_registers=plain)
    name = " ".join(call.args[0].value.lower() for call in calls if ir.op_of(call) == "call_extern")
    if name and stored and not any(store.buffer.scope() == "global" for store in ir.find(stmt, tirx.BufferStore)):
        # The user's own function gets an address, and only its name tells what for.
        if "load" in name and "store" not in name:
            return StatementWork(
                "load", "load", _names(loaded + stored), _names(w for w in writes if w not in stored), tiled
            )
        if not any(word in name for word in ("store", "atomic")):
            return StatementWork("mixed", "call", _names(loaded + stored), (), tiled)
    if stored:
        return StatementWork("store", verb or "store", _names(loaded), _names(stored), tiled, exponential)
    if loaded:
        return StatementWork("load", verb or "load", _names(loaded), _names(writes), tiled, exponential)
    return StatementWork("compute", verb or "compute", (), _names(writes), tiled, exponential)


def accesses(stmt: ir.Stmt) -> tuple[list[Any], list[Any]]:
    """The buffers that a statement reads and writes."""
    reads, writes, addressed = [], [], []
    parts = ir.find(stmt, (tirx.Call, tirx.BufferLoad, tirx.BufferStore))
    for call in parts:
        op = ir.op_of(call)
        if op in ("region", "tileop.region", "access_ptr", "address_of") and isinstance(call.args[0], tirx.BufferLoad):
            mask = _READ | _WRITE if op == "address_of" else ir.constant(call.args[2 if op == "access_ptr" else 1]) or 0
            addressed.append(call.args[0])
            reads += [call.args[0].buffer] * bool(mask & _READ)
            writes += [call.args[0].buffer] * bool(mask & _WRITE)
    for part in parts:
        if isinstance(part, tirx.BufferStore):
            writes.append(part.buffer)
        elif isinstance(part, tirx.BufferLoad) and not any(map(part.same_as, addressed)):
            reads.append(part.buffer)
    return reads, writes


def _names(buffers: Iterable[Any]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(str(buffer.name) for buffer in buffers))


def _arithmetic_over_memory(works: Sequence[StatementWork]) -> float:
    """How many times longer the arithmetic takes than the loads and stores; 0 where that is not the question."""
    memory = [work.effort for work in works if work.op in ("load", "store")]
    if not memory or any(work.op == "mma" for work in works):
        return 0
    return sum(work.effort for work in works if work.op in ("compute", "reduce")) / (LATENCY + sum(memory))


def _without_dwarfed(works: Sequence[StatementWork]) -> Sequence[StatementWork]:
    dwarfed = ("load", "store") if _arithmetic_over_memory(works) >= _DWARFS else ()
    return [work for work in works if work.op not in dwarfed]


def op_of_all(works: Sequence[StatementWork]) -> RangeOp:
    """One word for a run of statements, after what takes their time."""
    if _arithmetic_over_memory(works := _without_dwarfed(works)) >= 1:
        return "mixed"
    ops = {work.op for work in works}
    if "reduce" in ops and ops <= {"reduce", "compute"} and any(work.exponential for work in works):
        return "softmax"
    for side in ("compute", "reduce"):
        ops = ops - {side} if len(ops) > 1 and (side == "compute" or "mma" in ops) else ops
    return ops.pop() if len(ops) == 1 else "mixed" if ops else "compute"


def name_of_all(works: Sequence[StatementWork]) -> str:
    """`copy K → K_shared` for one statement; for several, what they do and the buffers that they leave."""
    op = op_of_all(works := _without_dwarfed(works))
    main = [work for work in works if work.op == op] or works
    minor = op == "mixed" and _arithmetic_over_memory(works) < 1
    verbs = dict.fromkeys(work.verb for work in main if not (minor and work.op == "compute"))
    if op == "softmax":
        return f"softmax {next(name for work in works if work.op == 'reduce' for name in (*work.reads, ''))}".strip()
    verb = "compute" if op == "compute" and len(verbs) != 1 else ", ".join(verbs)
    if op == "mixed":
        reads = [name for work in works if work.op in ("load", "store", "mixed") for name in work.reads]
        writes = [name for work in works if work.op == "store" for name in work.writes] or list(works[-1].writes)
    else:
        reads, writes = ([name for work in main for name in getattr(work, side)] for side in ("reads", "writes"))
    inputs = _listed(reads, " × " if op == "mma" and len(set(main)) == 1 else ", ")
    return " ".join(filter(None, [verb, inputs, "→" if inputs and writes else "", _listed(writes, ", ")]))


def _listed(names: list[str], separator: str) -> str:
    names = list(dict.fromkeys(names))
    return separator.join(names[:_MOST_NAMES] + ["…"] * (len(names) > _MOST_NAMES))
