"""Memory and streams on a GPU or the CPU.

Memory comes from the runtime, not from torch, so the program's own memory statistics stay as they were. It is read and
cleared on a stream of our own, which never waits for the program's.
"""

import ctypes
import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from ctypes import byref, c_int, c_size_t, c_void_p
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
import tvm_ffi

from tl_trace.data.model import Array, Hardware
from tl_trace.errors import TraceError

_HOST_TO_DEVICE, _DEVICE_TO_HOST, _DEVICE_TO_DEVICE = 1, 2, 3
_RELAXED_CAPTURE, _NON_BLOCKING, _PORTABLE_AND_MAPPED = 2, 1, 3
# Of cudaDeviceAttr. Clock rates are in kHz.
_CLOCK_RATE, _MEMORY_CLOCK_RATE, _BUS_BITS, _L2_BYTES = 13, 36, 37, 38
_PER_SM = 39, 82, 81, 106  # threads, registers, bytes of shared memory, blocks
_HIP_WALL_CLOCK_RATE = 10017  # hipDeviceAttributeWallClockRate, in kHz
GPU_TARGETS = "cuda", "hip"
_STAGING_BYTES = 4 << 20

_own_streams: dict[int, c_void_p] = {}  # by GPU


class DeviceError(TraceError):
    """The GPU's runtime refused a call."""


class Device(ABC):
    """What recording needs of the place where kernels run."""

    target: str
    card: str
    sm_count = 1
    timer_ns = 1.0  # per count of the global timer
    nominal_ghz = 1.0
    hardware: Hardware | None = None
    _page: Array = np.empty(0, np.uint32)

    def current(self) -> AbstractContextManager[None]:
        """Makes this the thread's device, and allows calls that a CUDA graph's capture would otherwise forbid."""
        return nullcontext()

    @abstractmethod
    def stream(self) -> int:
        """The stream of the launch in progress."""

    @abstractmethod
    def is_capturing(self, stream: int) -> bool: ...

    @abstractmethod
    def allocate(self, size: int) -> int:
        """The address of `size` bytes that may hold anything, or 0 if there are none."""

    @abstractmethod
    def free(self, address: int) -> None: ...

    @abstractmethod
    def clear(self, address: int, size: int) -> None: ...

    @abstractmethod
    def read(self, address: int, into: Array, pitch: int = 0) -> None:
        """With a pitch, the rows of `into` lie that many bytes apart on the device."""

    @abstractmethod
    def copy(self, to: int, address: int, size: int, stream: int) -> None:
        """Within the device, after what is queued on that stream."""

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def mapped(self, words: int) -> Array:
        """Zeroed host memory that kernels can write at its own address. It lasts as long as the process."""

    def word(self) -> Array:
        """One such word."""
        page = self._page if len(self._page) else self.mapped(1024)
        self._page = page[1:]
        return page[:1]


class Cpu(Device):
    target, card = "cpu", "CPU"

    def __init__(self) -> None:
        self._blocks: dict[int, Array] = {}

    def stream(self) -> int:
        return threading.get_ident()  # each thread runs its launches in order

    def is_capturing(self, stream: int) -> bool:
        return False

    def allocate(self, size: int) -> int:
        try:
            block = np.zeros(size, np.uint8)
        except MemoryError:
            return 0
        self._blocks[block.ctypes.data] = block
        return block.ctypes.data

    def free(self, address: int) -> None:
        del self._blocks[address]

    def clear(self, address: int, size: int) -> None:
        ctypes.memset(address, 0, size)

    def read(self, address: int, into: Array, pitch: int = 0) -> None:
        for at, row in enumerate(into if pitch else [into]):
            ctypes.memmove(row.ctypes.data, address + at * pitch, row.nbytes)

    def copy(self, to: int, address: int, size: int, stream: int) -> None:
        ctypes.memmove(to, address, size)

    def synchronize(self) -> None:
        """A CPU kernel has ended when its call returns."""

    def mapped(self, words: int) -> Array:
        return self._blocks[self.allocate(4 * words)].view(np.uint32)


class Gpu(Device):
    def __init__(self, index: int) -> None:
        self.index, self.target = index, "hip" if torch.version.hip else "cuda"
        library = "libamdhip64.so" if torch.version.hip else f"libcudart.so.{torch.version.cuda.split('.')[0]}"
        self._runtime = ctypes.CDLL(library)
        self._device = tvm_ffi.device("rocm" if torch.version.hip else "cuda", index)
        self._is_capturing = self._function("StreamIsCapturing")
        self._staging_lock = threading.Lock()
        properties = torch.cuda.get_device_properties(index)
        self.card, self.sm_count = properties.name, properties.multi_processor_count
        if torch.version.hip:
            self.timer_ns, self.nominal_ghz = 1e6 / self._attribute(_HIP_WALL_CLOCK_RATE), 0.0
            return
        self.nominal_ghz = self._attribute(_CLOCK_RATE) / 1e6
        self.hardware = Hardware(
            (properties.major, properties.minor),
            self.nominal_ghz,
            2 * self._attribute(_MEMORY_CLOCK_RATE) * self._attribute(_BUS_BITS) / 8e6,  # two transfers a cycle
            *map(self._attribute, (_L2_BYTES, *_PER_SM)),
        )

    def _function(self, name: str) -> Any:
        return getattr(self._runtime, self.target + name)

    def _call(self, name: str, *args: Any) -> None:
        if code := self._function(name)(*args):
            self._function("GetLastError")()  # or torch would report it as its own
            describe = self._function("GetErrorString")
            describe.restype = ctypes.c_char_p
            raise DeviceError(describe(code).decode())

    def _attribute(self, which: int) -> int:
        self._call("DeviceGetAttribute", byref(value := c_int()), which, self.index)
        return value.value

    @contextmanager
    def current(self) -> Iterator[None]:
        self._call("GetDevice", byref(before := c_int()))
        self._call("ThreadExchangeStreamCaptureMode", byref(mode := c_int(_RELAXED_CAPTURE)))
        try:
            self._call("SetDevice", self.index)
            yield
        finally:
            # Setting a device creates its context, and a new thread's device is 0 whether or not the program uses it.
            if before.value != self.index and torch._C._cuda_hasPrimaryContext(before.value):
                self._function("SetDevice")(before)
            self._function("ThreadExchangeStreamCaptureMode")(byref(mode))

    def stream(self) -> int:
        return tvm_ffi.get_raw_stream(self._device)

    def is_capturing(self, stream: int) -> bool:
        if not stream:  # the default stream cannot be captured
            return False
        if stream == torch._C._cuda_getCurrentRawStream(self.index):  # this way is several times as quick
            return is_capturing()
        self._is_capturing(c_void_p(stream), byref(status := c_int()))
        return bool(status.value)

    def allocate(self, size: int) -> int:
        with self.current():
            if self._function("Malloc")(byref(address := c_void_p()), c_size_t(size)):
                self._function("GetLastError")()
        return address.value or 0

    def free(self, address: int) -> None:
        with self.current():
            self._call("Free", c_void_p(address))

    @cached_property
    def _own_stream(self) -> c_void_p:
        self._call("StreamCreateWithFlags", byref(stream := c_void_p()), _NON_BLOCKING)
        _own_streams[self.index] = stream
        return stream

    def _now(self, name: str, *args: Any) -> None:
        with self.current():
            self._call(name, *args, self._own_stream)
            self._call("StreamSynchronize", self._own_stream)

    @cached_property
    def _staging(self) -> Array:
        """Copies go through pinned memory, since other threads' launches can queue behind one of pageable memory."""
        return self.mapped(_STAGING_BYTES // 4).view(np.uint8)

    def clear(self, address: int, size: int) -> None:
        """By a copy, since a memset may be a kernel, and wait for an SM."""
        with self._staging_lock:
            self._staging[:size] = 0
            for done in range(0, size, _STAGING_BYTES):
                length, zeros = c_size_t(min(size - done, _STAGING_BYTES)), c_void_p(self._staging.ctypes.data)
                self._now("MemcpyAsync", c_void_p(address + done), zeros, length, _HOST_TO_DEVICE)

    def read(self, address: int, into: Array, pitch: int = 0) -> None:
        rows = into.reshape(len(into) if pitch else 1, -1).view(np.uint8) if into.size else np.empty((0, 1))
        width = min(rows.shape[1], _STAGING_BYTES)
        height = _STAGING_BYTES // width
        for row, column in itertools.product(range(0, len(rows), height), range(0, rows.shape[1], width)):
            part, start = rows[row : row + height, column : column + width], c_void_p(address + row * pitch + column)
            with self._staging_lock:
                to, length = c_void_p(self._staging.ctypes.data), c_size_t(part.shape[1])
                if len(part) == 1:
                    self._now("MemcpyAsync", to, start, length, _DEVICE_TO_HOST)
                else:
                    sizes = c_size_t(pitch), length, c_size_t(len(part))
                    self._now("Memcpy2DAsync", to, length, start, *sizes, _DEVICE_TO_HOST)
                part[:] = self._staging[: part.size].reshape(part.shape)

    def copy(self, to: int, address: int, size: int, stream: int) -> None:
        # The default stream is the current device's.
        with nullcontext() if torch._C._cuda_getDevice() == self.index else self.current():
            self._call(
                "MemcpyAsync", c_void_p(to), c_void_p(address), c_size_t(size), _DEVICE_TO_DEVICE, c_void_p(stream)
            )

    def synchronize(self) -> None:
        with self.current():
            self._call("DeviceSynchronize")

    def mapped(self, words: int) -> Array:
        with self.current():
            name = "HostMalloc" if self.target == "hip" else "HostAlloc"
            self._call(name, byref(address := c_void_p()), c_size_t(4 * words), _PORTABLE_AND_MAPPED)
        block = np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_uint32)), (words,))
        block[:] = 0
        return block


CPU = Cpu()
gpu = cache(Gpu)


def current(target: str) -> Device:
    return finder(target)()


def finder(target: str) -> Callable[[], Device]:
    """What gives the current device. Inside a launch that is the tensors', which TileLang's host stub has set."""
    return (lambda: gpu(torch._C._cuda_getDevice())) if target in GPU_TARGETS else lambda: CPU


def cupti_library() -> ctypes.PyDLL:
    """The one that torch has loaded."""
    return ctypes.PyDLL(f"libcupti.so.{str(torch.version.cuda).partition('.')[0]}")


def own_stream_ids() -> set[tuple[int, int]]:
    """Each GPU that we have a stream on, with the number by which CUPTI, while it records, knows that stream."""
    found = set()
    for index, stream in list(_own_streams.items()) if torch.version.cuda else ():
        with gpu(index).current():
            if not cupti_library().cuptiGetStreamIdEx(None, stream, 0, byref(number := ctypes.c_uint32())):
                found.add((index, number.value))
    return found


def is_capturing() -> bool:
    """Whether torch's current stream is being captured into a graph."""
    return torch._C._cuda_isCurrentStreamCapturing()
