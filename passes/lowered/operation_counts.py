"""Counts the operations and bytes of one lowered statement, for the threads that run it."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tvm import DataType, tirx

from tl_trace.data.model import Array
from tl_trace.data.work import Instruction, Path
from tl_trace.passes.lowered.access_patterns import (
    LINE_BYTES,
    SECTOR_BYTES,
    bank_cycles,
    distinct_part,
    lane_addresses,
    pieces,
)
from tl_trace.passes.lowered.thread_masks import ThreadMasks
from tl_trace.passes.tir import intrinsics, ir

_FLOPS = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Min, tirx.Max, tirx.Div)
_SPECIAL = re.compile(
    r"_*(exp(2|10)?|log(2|10|1p)?|r?sqrt|tanh?|sin|cos|erf|sigmoid|pow|fast_rcp|ieee_f(rcp|r?sqrt|div))"
)
_FLOPS_OF_CALL = {"fma": 2, "ieee_fmaf": 2, "fma2": 2}
_FLOPS_OF_CALL |= dict.fromkeys("add2 sub2 mul2 max2 min2 fmul max_nan min_nan ieee_add ieee_sub ieee_mul".split(), 1)
_NO_INSTRUCTION = ("reinterpret", "likely", "infinity", "type_annotation", "tvm_tuple")
_POINTERS = ("tvm_access_ptr", "address_of")
_TYPES = {"e4m3|e5m2|float8|fp8|e2m3|e3m2": "fp8", "e2m1|float4": "fp4", "bf": "bf16", "int8|[iu]8": "int8"}
_TYPES |= {"int4": "int4", "64": "fp64", "32": "tf32", "16": "fp16"}
_BITS = {"fp4": 4, "int4": 4, "fp8": 8, "int8": 8, "fp16": 16, "bf16": 16, "tf32": 32, "fp64": 64}


@dataclass
class Counts:
    """The fields of `Statement` that add up, and its global accesses by all but their bytes, sectors and lines."""

    sums: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    words: dict[str, Any] = field(default_factory=dict)
    accesses: dict[tuple[Any, bool, Path, int, str, bool], Array] = field(default_factory=dict)


class OperationCounter:
    """`tensors` gives the host's data pointer for each parameter that is a pointer or a TMA descriptor."""

    def __init__(self, masks: ThreadMasks, parameters: Any, tensors: Mapping[Any, Any]) -> None:
        self._masks, self._parameters, self._tensors = masks, set(parameters), tensors
        self._blocks = {var: axis[-1] for axis, (var, _) in masks.axes.items() if axis.startswith("block")}
        self.hidden: set[tuple[str, str]] = set()

    def add(self, counts: Counts, part: Any, active: Array, unrolled: Sequence[tuple[Any, int]], inner: Any) -> None:
        """Adds a statement or an expression that the active threads run in the `unrolled` loops of one tile op.

        `inner` is the variable of the loop next around it, if nvcc can unroll that."""
        self._counts, self._active, self._unrolled, self._inner = counts, active, unrolled, inner
        self._times = float(math.prod(trips for _, trips in unrolled))
        self._threads, self._warps = int(active.sum()), len(np.unique(self._masks.warp[active]))
        if isinstance(part, tirx.BufferStore):
            self._element(part, store=True)
        self._value(part.value if isinstance(part, tirx.BufferStore | tirx.Evaluate | tirx.Bind) else part)

    def _count(self, **each_thread: float) -> None:
        for name, count in each_thread.items():
            self._counts.sums[name] += count * self._threads * self._times

    def _value(self, expr: ir.Expr, hoisted: bool = False) -> bool:
        """Whether it depends on data. What is `hoisted` out of a vector's loop costs no arithmetic worth counting."""
        if isinstance(expr, tirx.BufferLoad):
            self._element(expr, store=False)
            return True
        if isinstance(expr, tirx.Call):
            return self._call(expr, hoisted)
        if isinstance(expr, tirx.Broadcast):
            return self._value(expr.value, hoisted=True)
        operands = _operands(expr)
        if not any([self._value(operand, hoisted) for operand in operands]):
            return False
        if hoisted or isinstance(expr, tirx.Shuffle) or str(expr.dtype).startswith("bool"):  # tests are mostly merged
            return True
        dtype = expr.dtype
        lanes, paired = dtype.lanes, 0.5 if dtype.bits <= 16 and dtype.lanes > 1 else 1
        if isinstance(expr, _FLOPS) and "float" in str(dtype):
            fused = isinstance(expr, tirx.Add | tirx.Sub) and any(isinstance(each, tirx.Mul) for each in operands)
            divides = float(isinstance(expr, tirx.Div) and not isinstance(expr.b, tirx.FloatImm | tirx.Broadcast))
            if divides and isinstance(expr.b, tirx.BufferLoad):  # one reciprocal serves all that it divides
                divides = distinct_part(expr.b.indices[-1], self._unrolled)
            self._count(flops=lanes, arithmetic=lanes * paired * (not fused), exponentials=lanes * divides)
        else:
            self._count(arithmetic=lanes * paired)
        return True

    def _call(self, call: ir.Expr, hoisted: bool) -> bool:
        op, args = ir.op_of(call), list(call.args)
        if intrinsics.is_mma(op):
            self._mma(op, args)
        elif op in intrinsics.BULK_LOADS or op in intrinsics.BULK_STORES:
            self._bulk(op, args)
        elif op in intrinsics.ASYNC_LOADS:
            width = (ir.constant(args[2]) or 0) * (_pointed(args[1])[2] if call.op.name.startswith("tl.") else 1)
            for pointer, store in ((args[0], True), (args[1], False)):
                self._access(*_pointed(pointer), width, store, "async")
        elif op in ("ptx_ldmatrix", "ptx_stmatrix"):
            matrices = next(n for arg in args[1:] if (n := ir.constant(arg)))
            pointer = next((arg for arg in args if ir.op_of(arg) in _POINTERS), None)
            if pointer is not None:
                self._shared(*_pointed(pointer), 16, lanes=8 * matrices)
        elif moved := re.fullmatch(r"(ld|st)[gs](\d+)|atomic_[a-z]+?(?:x(\d))?(?:_\w*)?", op):
            data, index, size = _pointed(args[0])
            width = int(moved[2]) // 8 if moved[2] else size * int(moved[3] or 1)
            self._access(
                data, index, size, width, moved[1] != "ld" and "load" not in op, "plain" if moved[1] else "atomic"
            )
            for arg in args[1:]:
                self._value(arg)
        elif op in ("call_extern", "call_pure_extern"):
            self._extern(args[0].value, args[1:])
        elif op in _POINTERS or intrinsics.is_synchronising(op) or "descriptor" in op:
            return False
        else:
            data = any([self._value(arg, hoisted) for arg in args])
            if data and not hoisted and op not in _NO_INSTRUCTION and "handle" not in str(call.dtype):
                lanes, special = max(call.dtype.lanes, 1), bool(_SPECIAL.fullmatch(op))
                self._count(flops=lanes * _FLOPS_OF_CALL.get(op, 0), arithmetic=lanes, exponentials=lanes * special)
            return data
        return True

    def _extern(self, name: str, args: list[Any]) -> None:
        for arg in args:
            self._value(arg)
        if reduced := re.match(r"tl::AllReduce<[\w:]+, (\d+), (\d+)", name):
            steps = math.log2(max(1, int(reduced[1]) // int(reduced[2])))
            self._count(flops=steps, arithmetic=2 * steps)
        elif re.search("mma|gemm", name):
            self.hidden.add((name.partition("<")[0], "tensor_ops"))
        if (
            any(_pointed(arg)[0] in self._tensors and "handle" in str(arg.dtype) for arg in args)
            and "prefetch" not in name
        ):
            self.hidden.add((name.partition("<")[0], "accesses"))

    def _mma(self, op: str, args: list[Any]) -> None:
        words = [arg.value for arg in args if isinstance(arg, tirx.StringImm)]
        shape = next(filter(None, (re.search(r"(\d+)[nx](\d+)[kx](\d+)", word) for word in words)), None)
        named = [word for word in words if shape is None or word != shape.string]
        kind = next((kind for word in named for names, kind in _TYPES.items() if re.search(names, word)), "")
        instruction: Instruction = "wgmma" if "wgmma" in op else "mfma" if op.startswith("tvm_") else "mma"
        if "tcgen05" in op and kind and (descriptor := ir.constant(args[7])) is not None:
            m, n, k, instruction = (
                (descriptor >> 24 & 31) << 4,
                (descriptor >> 17 & 63) << 3,
                256 // _BITS[kind],
                "tcgen05",
            )
        elif shape and kind:
            m, n, k = map(int, shape.groups())
        else:
            self.hidden.add((op, "tensor_ops"))
            return
        issued = self._times * (self._warps / 4 if instruction == "wgmma" else self._warps)
        sparse = 2 if "_sp" in op else 1
        self._counts.sums["tensor_ops"] += 2 * m * n * k / sparse * issued
        self._counts.words |= {"tensor_type": kind, "instruction": instruction}
        if instruction == "wgmma":  # its operands come from shared memory each time
            rows = n + m / sparse * op.endswith("ss")
            self._counts.sums["shared_cycles"] += rows * k * _BITS[kind] / 8 / LINE_BYTES * issued

    def _bulk(self, op: str, args: list[Any]) -> None:
        pointers = [arg for arg in args if ir.op_of(arg) in _POINTERS]
        shared = next((arg for arg in pointers if _scope(_pointed(arg)[0]).startswith("shared")), None)
        source = next((each for arg in args if (each := _pointed(arg)[0]) in self._tensors), None)
        size = None
        if shared is not None and any(arg.same_as(source) for arg in args):  # a descriptor, whose box is the tile
            size = (ir.constant(shared.args[3]) or 0) * _pointed(shared)[2] if len(shared.args) > 3 else None
        elif shared is not None:
            size = max(ir.constant(arg) or 0 for arg in args)
        if not size or source is None:
            self.hidden.add((op, "accesses"))
            return
        where = [arg for arg in args if not arg.same_as(shared) and not _scope(_pointed(arg)[0]).startswith("shared")]
        for arg in where:
            if ir.op_of(arg) not in _POINTERS:
                self._loads_in(arg)
        moved = size * self._threads * self._times
        self._counts.sums["shared_cycles"] += moved / LINE_BYTES
        path: Path = "atomic" if op == "tma_store" and ir.constant(args[-2]) else "bulk"  # it may add to what is there
        self._global(source, op in intrinsics.BULK_STORES, path, int(size), where, [moved, moved, moved / LINE_BYTES])

    def _element(self, access: Any, store: bool) -> None:
        index, dtype = access.indices[-1], (access.value if store else access).dtype
        self._loads_in(index)
        if access.buffer.scope().startswith("local"):
            return
        width = dtype.bits * dtype.lanes / 8
        if isinstance(index, tirx.Broadcast):
            index, width = index.value, dtype.bits / 8
        elif isinstance(index, tirx.Ramp) and ir.constant(index.stride) == 1:
            index = index.base
        size = access.buffer.dtype.bits * access.buffer.dtype.lanes / 8
        times = self._times
        self._times *= 1 if store else distinct_part(ir.inlined(index, self._masks.values), self._unrolled)
        self._access(access.buffer.data, index, size, width, store, "plain")
        self._times = times

    def _loads_in(self, index: ir.Expr) -> None:
        if not isinstance(index, tirx.IntImm | tirx.Var | tirx.StringImm):
            for load in ir.find(index, tirx.BufferLoad):
                if load.buffer.data in self._tensors:
                    self._element(load, store=False)

    def _addresses(self, index: ir.Expr, size: float) -> Array | None:
        if index is None or index.dtype.lanes > 1:
            return None
        index = ir.inlined(index, self._masks.values)
        return lane_addresses(index, size, self._masks, self._active, self._parameters)

    def _access(self, data: Any, index: ir.Expr, size: float, bytes_each: float, store: bool, path: Path) -> None:
        width = math.ceil(bytes_each)
        if _scope(data) in ("shared", "shared.dyn"):
            self._shared(data, index, size, width)
        elif data in self._tensors and width:
            lanes, moved = self._addresses(index, size), bytes_each * self._threads
            sizes = [moved, moved, moved / LINE_BYTES]
            if lanes is not None:
                warps = self._threads / (lanes >= 0).sum()
                asked = len(np.unique(lanes[lanes >= 0])) * bytes_each
                sectors, lines = (pieces(lanes, width, piece) for piece in (SECTOR_BYTES, LINE_BYTES))
                sizes = [asked * warps, sectors * SECTOR_BYTES * warps, lines * warps]
            self._global(data, store, path, width, [index], [each * self._times for each in sizes])

    def _global(self, data: Any, store: bool, path: Path, width: int, where: list[Any], sizes: list[float]) -> None:
        parts = [ir.inlined(each, self._masks.values) for each in where if each is not None]
        used = {self._blocks.get(var, "") for part in parts for var in ir.find(part, tirx.Var)}
        loads = [load for part in parts for load in ir.find(part, tirx.BufferLoad)]
        loads = [load for load in loads if load.buffer.scope() != "shared.barrier"]
        if any(load.buffer.data not in self._tensors for load in loads):
            used = set("xyz")  # what a variable or shared memory holds may have come from any of them
        key = (
            self._tensors[data],
            store,
            path,
            width,
            "".join(sorted(used)),
            any(load.buffer.scope() != "local.var" for load in loads),
        )
        self._counts.accesses[key] = self._counts.accesses.get(key, 0) + np.array(sizes)

    def _shared(self, data: Any, index: ir.Expr, size: float, width: int, lanes: int | None = None) -> None:
        addresses = self._addresses(index, size)
        share = 1.0
        if (
            addresses is not None
            and width < 16
            and self._inner is not None
            and not (addresses[addresses > 0] % 16).any()
        ):
            following = self._addresses(
                ir.substitute(ir.inlined(index, self._masks.values), {self._inner: self._inner + 1}), size
            )
            if following is not None and ((following - addresses)[addresses >= 0] == width).all():
                share, width = width / 16, 16  # nvcc joins aligned neighbours in shared memory into one access
        least = taken = -(-(lanes or self._masks.warp_size) * width // LINE_BYTES)
        if addresses is not None and self._masks.warp_size == 32:
            least, taken = bank_cycles(addresses[:lanes], min(width, 16))
        self._counts.sums["shared_cycles"] += least * share * self._warps * self._times
        self._counts.sums["conflict_cycles"] += (taken - least) * share * self._warps * self._times
        if least and taken // least > self._counts.words.get("conflict_ways", 1):
            self._counts.words |= {"conflict_ways": taken // least, "conflict_buffer": str(data.name)}


def _operands(expr: ir.Expr) -> list[ir.Expr]:
    if isinstance(expr, tirx.Cast):
        return [expr.value]
    if isinstance(expr, tirx.Select):
        return [expr.condition, expr.true_value, expr.false_value]
    if isinstance(expr, tirx.Let):
        return [expr.value, expr.body]
    if isinstance(expr, tirx.Shuffle):
        return list(expr.vectors)
    return [getattr(expr, name) for name in "ab" if hasattr(expr, name)]


def _pointed(pointer: ir.Expr) -> tuple[Any, ir.Expr | None, float]:
    """A pointer's variable, its offset in elements, and an element's bytes."""
    op = ir.op_of(pointer)
    if op == "tvm_access_ptr":
        dtype = DataType(pointer.args[0].dtype)
        return pointer.args[1], pointer.args[2], dtype.bits * dtype.lanes / 8
    load = pointer.args[0] if op == "address_of" else pointer
    if isinstance(load, tirx.BufferLoad):
        index = load.indices[-1]
        return load.buffer.data, getattr(index, "base", index), load.buffer.dtype.bits * load.buffer.dtype.lanes / 8
    return pointer, None, 1


def _scope(data: Any) -> str:
    return str(getattr(getattr(data, "type_annotation", None), "storage_scope", ""))
