"""CUPTI's PC sampling, through ctypes. The structs are those of cupti_pcsampling.h, alike in CUDA 12 and 13."""

import ctypes
from collections.abc import Callable
from ctypes import addressof, byref, c_char_p, c_size_t, c_uint32, c_uint64, c_void_p, sizeof
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from tl_trace.data.model import Array, starts_of_runs
from tl_trace.data.samples import Sampling
from tl_trace.errors import TraceError

_PERIOD, _STALL_REASONS, _SCRATCH_BUFFER, _HARDWARE_BUFFER, _MODE, _START_STOP = range(1, 7)  # attributes
_DATA_BUFFER, _WORKER_SLEEP = 8, 9
_CONTINUOUS = 1
_ALREADY_ENABLED = 1  # CUPTI_ERROR_INVALID_PARAMETER
_OUT_OF_MEMORY = 8  # from a read: the hardware's buffer overran
_NAME_BYTES = 128
_PCS_PER_READ = 8192
_WORKER_SLEEP_MS = 20  # between two runs of CUPTI's decoder, which empties the hardware's buffer
_STALL_BITS = 16
_STALLED, _REPEATED = "smsp__pcsamp_warps_issue_stalled_", "_not_issued"

Function = tuple[int, str]  # its cubin's CRC, and its symbol
Counts = dict[tuple[int, str], int]  # samples by address and by the hardware's name for the stall
Run = Callable[[list[partial[int]]], list[int]]  # makes calls that no other thread's launch may meet

_PC = np.dtype(
    [
        ("size", "u8"),
        ("cubinCrc", "u8"),
        ("pcOffset", "u8"),
        ("functionIndex", "u4"),
        ("functionName", "u8"),
        ("stallReasonCount", "u8"),
        ("stallReason", "u8"),
        ("correlationId", "u4"),
    ],
    align=True,
)


class _Data(ctypes.Structure):
    _fields_ = [
        ("size", c_size_t),
        ("collectNumPcs", c_size_t),
        ("totalSamples", c_uint64),
        ("droppedSamples", c_uint64),
        ("totalNumPcs", c_size_t),
        ("remainingNumPcs", c_size_t),
        ("rangeId", c_uint64),
        ("pPcData", c_void_p),
        ("nonUsrKernelsTotalSamples", c_uint64),
        ("hardwareBufferFull", ctypes.c_uint8),
    ]


class _Attribute(ctypes.Structure):
    _fields_ = [("attributeType", c_uint32), ("attributeStatus", c_uint32), ("attributeData", c_uint64 * 3)]


class CuptiError(TraceError):
    def __init__(self, call: str, name: str) -> None:
        super().__init__(f"{call} gave {name}")
        self.name = name


@dataclass
class Readout:
    """The samples of any number of windows. Its size is bounded by that of the code that ran."""

    tally: Sampling = Sampling()
    failure: str = ""  # what cut a window short
    longest: float = 0.0  # the seconds of the longest window
    stalls: dict[int, str] = field(default_factory=dict)  # their names, by index
    _functions: dict[Function, tuple[Array, Array]] = field(default_factory=dict)  # addresses with stalls; counts

    def add(self, function: Function, addresses: Array, stalls: Array, counts: Array) -> None:
        keys = addresses.astype(np.int64) << _STALL_BITS | stalls
        earlier, their_counts = self._functions.get(function, (keys[:0], counts[:0]))
        keys, rows = np.unique(np.concatenate([earlier, keys]), return_inverse=True)
        self._functions[function] = keys, np.bincount(rows, np.concatenate([their_counts, counts])).astype(np.int64)

    def count(self, **more: float) -> None:
        self.tally = replace(self.tally, **{name: getattr(self.tally, name) + more[name] for name in more})

    @property
    def totals(self) -> dict[Function, int]:
        return {function: int(counts.sum()) for function, (_, counts) in self._functions.copy().items()}

    def counts_of(self, function: Function) -> Counts:
        keys, counts = self._functions[function]
        places = (divmod(key, 1 << _STALL_BITS) for key in keys.tolist())
        return {(address, self.stalls[stall]): n for (address, stall), n in zip(places, counts.tolist(), strict=True)}


def _prepared(library: Any, name: str, *words: int | None) -> partial[int]:
    """Every call takes one struct of 64-bit words, the first of which is its size."""
    parameters = (c_uint64 * (1 + len(words)))(8 * (1 + len(words)), *(word or 0 for word in words))
    return partial(getattr(library, name), parameters)


def _check(library: Any, call: partial[int], code: int) -> None:
    if code:
        library.cuptiGetResultString(code, byref(text := c_char_p()))
        raise CuptiError(call.func.__name__, (text.value or b"").decode() or f"error {code}")


def crc_of(library: Any, cubin: bytes) -> int:
    call = _prepared(library, "cuptiGetCubinCrc", len(cubin), np.frombuffer(cubin, np.uint8).ctypes.data, 0)
    _check(library, call, call())
    return call.args[0][3]


class _Buffer:
    def __init__(self, stalls: int) -> None:
        self.pcs, self.stalls = np.zeros(_PCS_PER_READ, _PC), np.zeros((_PCS_PER_READ, stalls, 2), np.uint32)
        self.pcs["size"] = _PC.itemsize
        self.pcs["stallReason"] = self.stalls.ctypes.data + self.stalls.strides[0] * np.arange(_PCS_PER_READ)
        self.data = _Data(size=sizeof(_Data), collectNumPcs=_PCS_PER_READ, pPcData=self.pcs.ctypes.data)

    def add_to(self, readout: Readout) -> None:
        readout.count(taken=self.data.totalSamples, lost=self.data.droppedSamples)
        pcs = self.pcs[: self.data.totalNumPcs]
        pcs = pcs[order := np.lexsort((pcs["functionIndex"], pcs["cubinCrc"]))]
        for first, last in pairwise([*starts_of_runs(pcs["cubinCrc"], pcs["functionIndex"]), len(pcs)]):
            own = pcs[first:last]
            rows, columns = np.nonzero(np.arange(self.stalls.shape[1]) < own["stallReasonCount"][:, None])
            stalls, counts = self.stalls[order[first:last][rows], columns].T
            symbol = c_char_p(int(own["functionName"][0])).value or b""
            readout.add(
                (int(own["cubinCrc"][0]), symbol.decode(errors="replace")), own["pcOffset"][rows], stalls, counts
            )


class PcSampling:
    """One context's sampling. It holds the card's counters from its first `start` until `release`.

    Those two calls take about 50 ms each, and the first `enable` 100 ms. Another `start` or a `stop` takes 2 ms.
    """

    def __init__(self, library: Any, context: int) -> None:
        self._library, self._context = library, context
        self._stalls: dict[int, str] = {}
        self._is_enabled = False

    def enable(self, run: Run, cubin_hash: Any) -> None:
        """It stays so, which holds nothing: once CUPTI is in use, it knows only the code that is loaded while it is."""
        if not self._is_enabled:
            self._call("Enable", run=run)
            self._is_enabled = True
        if self._stalls:
            return
        if cubin_hash is not None:  # for the code that is loaded from now on
            run([partial(self._library.cuptiRegisterComputeCrcCallback, cubin_hash)])
        self._call("GetNumStallReasons", addressof(count := c_size_t()))
        indices, texts = np.zeros(count.value, np.uint32), np.zeros(count.value, f"S{_NAME_BYTES}")
        pointers = texts.ctypes.data + _NAME_BYTES * np.arange(count.value)
        self._call("GetStallReasons", count.value, indices.ctypes.data, pointers.ctypes.data)
        self._stalls = {  # CUPTI offers each stall twice, and some counters that are none
            index: name.removeprefix(_STALLED)
            for index, name in zip(indices.tolist(), map(bytes.decode, texts.tolist()), strict=True)
            if name.startswith(_STALLED) and not name.endswith(_REPEATED)
        }
        self._wanted = np.array(list(self._stalls), np.uint32)
        self._own, self._read = _Buffer(count.value), _Buffer(count.value)  # CUPTI needs one of its own

    def _prepared(self, name: str, *words: int) -> partial[int]:
        return _prepared(self._library, f"cuptiPCSampling{name}", None, self._context, *words)

    def _call(self, name: str, *words: int, run: Run | None = None) -> None:
        call = self._prepared(name, *words)
        _check(self._library, call, run([call])[0] if run else call())

    def configure(self, period: int, buffer_bytes: int, sums_bytes: int) -> None:
        """Each busy SM is to take a sample every 2**period cycles."""
        settings = {
            _STALL_REASONS: (len(self._wanted), self._wanted.ctypes.data),
            _PERIOD: (period,),
            _DATA_BUFFER: (addressof(self._own.data),),
            _MODE: (_CONTINUOUS,),
            _START_STOP: (1,),
            _HARDWARE_BUFFER: (buffer_bytes,),
            _SCRATCH_BUFFER: (sums_bytes,),
            _WORKER_SLEEP: (_WORKER_SLEEP_MS,),
        }
        attributes = (_Attribute * len(settings))(*(_Attribute(kind, 0, values) for kind, values in settings.items()))
        self._call("SetConfigurationAttribute", len(attributes), addressof(attributes))

    def start(self, run: Run) -> None:
        self._call("Start", run=run)

    def stop(self, run: Run) -> None:
        self._call("Stop", run=run)

    def read(self, into: Readout) -> bool:
        """Adds the samples of the window that was just stopped. False if the hardware's buffer overran."""
        into.stalls, call = self._stalls, self._prepared("GetData", addressof(self._read.data))
        while (code := call()) != _OUT_OF_MEMORY:
            _check(self._library, call, code)
            self._read.add_to(into)
            if not self._read.data.totalNumPcs:
                return True
        return False

    def release(self, run: Run) -> None:
        """Both calls may fail, as after a refused start or a fault. The next start will tell if that matters."""
        self._is_enabled = run([self._prepared("Disable"), self._prepared("Enable")])[1] in (0, _ALREADY_ENABLED)
