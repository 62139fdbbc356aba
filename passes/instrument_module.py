"""Puts recording into a split module: the helpers and parameters into each kernel, a call for them into its launch.

main_kernel(A, B)   ->   tl_trace.acquire(&launch, kernel, grid, scalars);  main_kernel(A, B, *launch)
"""

import math
from functools import partial
from importlib import resources
from typing import Any

import tvm
from tvm import tirx

from tl_trace.data import record_format
from tl_trace.errors import TwinError
from tl_trace.passes.instrument_kernel import AnalysedKernel, Frame, Recorded, is_dynamic_shared
from tl_trace.passes.lowered import cpu_kernels
from tl_trace.passes.lowered.thread_masks import ThreadMasks
from tl_trace.passes.lowered.tree import Node, grow
from tl_trace.passes.lowered.work_counts import work_of
from tl_trace.passes.placement.payloads import Payloads
from tl_trace.passes.placement.refused_markers import leaving_out
from tl_trace.passes.source.tag_propagation import Tracker
from tl_trace.passes.tir import ir
from tl_trace.passes.tir.helper_calls import helper, helper_value, recorder_block
from tl_trace.passes.twin_config import TwinConfig

_TARGETS = {"cuda": ("cuda", 32), "hip": ("hip", 64), "c": ("cpu", 1)}
_CONSTANTS = ("RECORD_BYTES", "HEADER_RECORDS", "TALLY_RECORDS", "MOST_RECORDS", "TIMER_CELLS", "TIMER_STRIDE")


def insert(mod: Any, config: TwinConfig, tracker: Tracker) -> None:
    for name, func in AnalysedModule(dict(mod.functions), tracker).recording(config).items():
        mod.update_func(name, func)


class AnalysedModule:
    """A lowered function and its kernels, from which any number of twins can be made."""

    def __init__(self, functions: dict[Any, Any], tracker: Tracker) -> None:
        self._functions, self._callees = functions, dict[Any, _Callee]()
        self._hosts = {name: func for name, func in functions.items() if func.attrs["target"].host is not None}
        for host in self._hosts.values():
            for call in map(_launch_in, ir.walk(host.body)):
                if call is not None:
                    self._callees[call.op] = _Callee(functions[call.op], call, host, tracker)
        self.kernels = {kernel.frame.index: kernel for each in self._callees.values() for kernel in each.kernels}

    def recording(self, config: TwinConfig) -> dict[Any, Any]:
        """The module's functions, as this twin has them."""
        functions = dict(self._functions)

        def launch(stmt: ir.Stmt) -> ir.Stmt | None:
            if (call := _launch_in(stmt)) is None:
                return None
            functions[call.op], before, added = self._callees[call.op].recording(config)
            call = tirx.Call(call.dtype, call.op, [*call.args, *added], call.annotations, call.span)
            made = tirx.Bind(stmt.var, call) if isinstance(stmt, tirx.Bind) else tirx.Evaluate(call)
            return ir.sequence([*before, made])

        for name, host in self._hosts.items():
            functions[name] = host.with_body(ir.rewrite(host.body, launch), host.span)
        return functions


def _launch_in(stmt: ir.Stmt) -> Any:
    call = stmt.value if isinstance(stmt, tirx.Evaluate | tirx.Bind) else None
    return call if isinstance(call, tirx.Call) and isinstance(call.op, tvm.ir.GlobalVar) else None


class _Callee:
    """A device function: one kernel on a GPU, and all of a function's kernels on the CPU."""

    def __init__(self, func: Any, call: Any, host: Any, tracker: Tracker) -> None:
        kind = func.attrs["target"].kind.name
        if kind not in _TARGETS or "cutedsl" in func.attrs["target"].keys:
            raise TwinError(f"its target, {kind}, has no recorder; tl_trace records on CUDA, HIP and the CPU")
        if kind == "hip" and not (card := str(func.attrs["target"].attrs.get("mcpu", "gfx9"))).startswith("gfx9"):
            raise TwinError(f"{card} has waves of 32; of AMD's cards, tl_trace records on those with 64 (gfx9)")
        if "code_block_source" in func.attrs:
            raise TwinError("it is written in CUDA, not TileLang")
        self._func, self._name, self._host, (self._target, self._warp_size) = (
            func,
            call.op.name_hint,
            host,
            _TARGETS[kind],
        )
        self._top = Node("scope", None, None, None)
        self._top.bodies = [grow(func.body, tracker.source.tags, self._top)]
        self._bound = {each.stmt.var: each.stmt.value for each in self._top.walk() if isinstance(each.stmt, tirx.Bind)}
        self._arguments = dict(zip(func.params, call.args, strict=True))
        scope = {*host.params, *ir.find(host.body, tirx.Var), *(s.var for s in ir.find(host.body, tirx.Bind))}
        for buffer in host.buffer_map.values():
            scope |= {buffer.data, *(v for e in (*buffer.shape, *buffer.strides) for v in ir.find(e, tirx.Var))}
        parameters = {arg: param for param, arg in self._arguments.items() if isinstance(arg, tirx.Var)}
        self._payloads = Payloads(tracker, parameters, scope)
        frames = self._cpu_frames() if kind == "c" else [self._gpu_frame()]
        self.kernels = [
            leaving_out(tracker.source, frame.index, partial(AnalysedKernel, frame, tracker, self._payloads))
            for frame in frames
        ]

    def recording(self, config: TwinConfig) -> tuple[Any, list[ir.Stmt], list[ir.Expr]]:
        """The traced function, what the host runs before it launches that, and the arguments that it adds."""
        recorded = [kernel.record(config) for kernel in self.kernels]
        added = {param: arg for arg, param in self._payloads.added.items()}
        if self._target == "cpu":
            body, before = self._on_cpu(recorded), list[ir.Stmt]()
        else:
            before, fields = self._acquire(self.kernels[0].frame, self._arguments | added)
            body, added = self._on_gpu(recorded[0], list(fields), config), added | fields
        header = _header(self._target, config) + "".join(each.layout.to_comment() for each in recorded)
        body, func = tirx.AttrStmt(0, "pragma_import_c", tirx.StringImm(header), body), self._func
        traced = tirx.PrimFunc([*func.params, *added], body, func.ret_type, func.buffer_map, func.attrs, func.span)
        return traced, before, list(added.values())

    def _scalars(self) -> list[Any]:
        """The kernel's integer parameters that are a tensor's extent, or that a loop's bounds depend on."""
        sizes = (size for buffer in self._host.buffer_map.values() for size in buffer.shape)
        extents = {var for size in sizes for var in ir.find(size, tirx.Var)}
        loops = [each.stmt for each in self._top.walk() if isinstance(each.stmt, tirx.For)]
        ends = (ir.inlined(tirx.Add(loop.min, ir.cast(loop.extent, loop.min.dtype)), self._bound) for loop in loops)
        used = {var for end in ends for var in ir.find(end, tirx.Var)}
        return [p for p, arg in self._arguments.items() if "int" in str(p.dtype) and (p in used or arg in extents)]

    def _gpu_frame(self) -> Frame:
        top, scalars = self._top, self._scalars()
        indices = {leaf.origin.kernel for leaf in top.leaves() if leaf.origin is not None}
        if len(indices) != 1:
            raise TwinError(f"{self._name} has no statement left that came from its source")
        masks = ThreadMasks(top, self._warp_size)
        extents = {axis: extent for axis, (_, extent) in masks.axes.items()}
        grid = [ir.inlined(extents.get(f"blockIdx.{axis}", tirx.const(1)), self._bound) for axis in "xyz"]
        block = helper_value("uint32", "block", *(int(ir.constant(extent) != 1) for extent in grid[1:]))
        work = work_of(top, masks, scalars, self._host, self._arguments)
        root = _where_blocks_start(top)
        cluster = math.prod(map(int, self._func.attrs.get("cluster_dims", ())))
        return Frame(root, indices.pop(), self._name, block, grid, self._warp_size, scalars, work=work, cluster=cluster)

    @staticmethod
    def _acquire(frame: Frame, on_host: dict[Any, Any]) -> tuple[list[ir.Stmt], dict[Any, ir.Expr]]:
        """The host's call for a launch's fields; and a new parameter for each, with its value."""
        asked = [ir.cast(ir.substitute(each, on_host), "int64") for each in (*frame.grid, *frame.scalars)]
        fields = [
            tirx.Var(f"tl_trace_{field}", "int64" if field in record_format.ADDRESSES else "uint32")
            for field in record_format.LAUNCH_FIELDS
        ]
        launch = tirx.decl_buffer((len(fields),), "int64", name="tl_trace_launch")
        # The callee writes here, since a packed call has no value before TileLang 0.1.16.
        room = tirx.Call("handle", "tirx.tvm_stack_alloca", [tirx.StringImm("shape"), len(fields)])
        asked = [tirx.StringImm(record_format.ACQUIRE), tirx.reinterpret("int64", launch.data), frame.index, *asked]
        before = [
            tirx.Bind(launch.data, room),
            tirx.DeclBuffer(launch),
            *(tirx.BufferStore(launch, tirx.const(0, "int64"), [at]) for at in range(len(fields))),
            tirx.Evaluate(tirx.Call("int32", "tirx.tvm_call_packed", asked)),
        ]
        return before, {field: ir.cast(launch[at], field.dtype) for at, field in enumerate(fields)}

    def _on_gpu(self, recorded: Recorded, fields: list[Any], config: TwinConfig) -> ir.Stmt:
        frame = self.kernels[0].frame
        body = _put_back(frame.root, [helper("open", *fields), *recorded.body])
        if config.blocks_per_sm and config.blocks_per_sm[frame.index]:
            body = _with_occupancy(body, config.blocks_per_sm[frame.index])
        return _with_shared(body, recorded.layout.launch_shared) if recorded.layout.launch_shared else body

    def _cpu_frames(self) -> list[Frame]:
        self._nests, scalars = cpu_kernels.kernels_in(self._top), self._scalars()
        return [Frame(k.root, k.index, self._name, k.block, k.grid, 1, scalars, k.extents) for k in self._nests]

    def _on_cpu(self, recorded: list[Recorded]) -> ir.Stmt:
        launches, top = {}, self._top
        for kernel, own in zip(self._nests, recorded, strict=True):
            inner = _put_back(kernel.root, [helper("scope_begin"), *own.body, helper("scope_end")], kernel.nest)
            ask = helper("ask", kernel.index, *kernel.grid, *self._scalars())
            launches[kernel.nest], top = [*recorder_block(ask), inner], kernel.nest.top
        return ir.sequence([helper("open"), *cpu_kernels.with_bodies(top, launches)])


def _where_blocks_start(top: Node) -> Node:
    """The whole kernel; or, to see the block index that the user's code sees, what follows `T.use_swizzle`."""
    for node in top.walk():
        if getattr(node.stmt, "attr_key", "") == "threadblock_swizzle_pattern":
            return node if node.leaves()[-1] is top.leaves()[-1] else top
        if node.kind == "leaf" and (node.origin is not None or node.is_wait):
            break
    return top


def _put_back(node: Node, stmts: list[ir.Stmt], top: Node | None = None) -> ir.Stmt:
    """The statements of `top`, or of the whole tree, with these as the body of `node`."""
    stmt = ir.sequence(stmts) if node.stmt is None else ir.rebuilt(node.stmt, [ir.sequence(stmts)])
    if node is top or node.parent is None:
        return stmt
    return _put_back(node.parent, [stmt if each is node else each.stmt for each in node.parent.bodies[0]], top)


def _with_occupancy(body: ir.Stmt, blocks: int) -> ir.Stmt:
    """Tells ptxas to keep to the registers that let this many blocks share an SM."""
    key = "tl.min_blocks_per_sm"
    body = ir.rewrite(body, lambda stmt: stmt.body if getattr(stmt, "attr_key", "") == key else None)
    return tirx.AttrStmt(0, key, blocks, body)


def _with_shared(body: ir.Stmt, size: int) -> ir.Stmt:
    """Makes the launch ask for `size` bytes of dynamic shared memory."""

    def grown(stmt: ir.Stmt) -> ir.Stmt | None:
        if not is_dynamic_shared(stmt):
            return None
        old = stmt.buffer
        shape = (-(-size * 8 // (old.dtype.bits * old.dtype.lanes)),)
        new = tirx.decl_buffer(
            shape, old.dtype, old.name, old.data, scope="shared.dyn", data_alignment=old.data_alignment
        )
        return tirx.AllocBuffer(new, stmt.annotations)

    if any(map(is_dynamic_shared, ir.walk(body))):
        return ir.rewrite(body, grown)
    return ir.sequence(
        [tirx.AllocBuffer(tirx.decl_buffer((size,), "uint8", "tl_trace_shared", scope="shared.dyn")), body]
    )


def _header(target: str, config: TwinConfig) -> str:
    files: tuple[str, ...] = f"target_{target}.h", "launch.h", "recorder.h", f"recorder_{config.mode}.h"
    files += ("recorder_at_exit.h",) * (target == "cuda" and config.mode == "timeline")
    lines = [
        "// tl_trace helpers begin\n#ifndef __TLT_TRACE\n#define __TLT_TRACE\n",
        *(f"#define __TLT_{name} {getattr(record_format, name)}u\n" for name in _CONSTANTS),
        "#define __TLT_SHARED\n" * bool(config.shared_room),
        f"struct __tlt_launch {{ long long {', '.join(record_format.LAUNCH_FIELDS)}; }};\n",
        *(resources.files("tl_trace.passes.codegen").joinpath("include", file).read_text() for file in files),
        "#endif\n// tl_trace helpers end\n",
    ]
    return "".join(lines)
