"""Asks the CUDA driver what a compiled kernel takes: registers, spills and occupancy."""

import ctypes
import re
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import tvm

from tl_trace.data.machine_code import Resources
from tl_trace.data.record_format import Layout
from tl_trace.devices import DeviceError, Gpu

_IMAGE = re.compile(rb"\x50\xed\x55\xba\x01\x00|\x7fELF.{14}\xbe\x00", re.DOTALL)  # a fatbin, or an ELF file for CUDA
_SHARED_BYTES, _LOCAL_BYTES, _REGISTERS, _MOST_DYNAMIC_SHARED = 1, 3, 4, 8  # of CUfunction_attribute
_BLOCK_SHARED_LIMIT = 97  # CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
_SCHEDULER_REGISTERS = 16384
_SHARED_STEP = 128
_DYNAMIC_ALIGNMENT = 1024  # TileLang's, to which the first dynamic shared memory of a kernel pads its static


class Compiled:
    """The kernels of one build, loaded a second time to be asked about."""

    def __init__(self, driver: Any, module: c_void_p, device: Gpu) -> None:
        self._driver, self._module, self._device = driver, module, device

    def _ask(self, name: str, *args: Any, kind: Any = c_int) -> Any:
        if code := getattr(self._driver, name)(byref(answer := kind()), *args):
            raise DeviceError(f"{name} failed with code {code}")
        return answer if kind is c_void_p else answer.value

    def _function(self, layout: Layout) -> tuple[c_void_p, int]:
        """The kernel, and the most dynamic shared memory that it could be launched with."""
        function = self._ask("cuModuleGetFunction", self._module, layout.name.encode(), kind=c_void_p)
        limit = self._ask("cuDeviceGetAttribute", _BLOCK_SHARED_LIMIT, self._device.index)
        limit -= self._ask("cuFuncGetAttribute", _SHARED_BYTES, function)
        self._driver.cuFuncSetAttribute(function, _MOST_DYNAMIC_SHARED, limit)
        return function, limit

    def _blocks(self, function: c_void_p, layout: Layout, shared: int) -> int:
        return self._ask("cuOccupancyMaxActiveBlocksPerMultiprocessor", function, layout.threads, c_size_t(shared))

    def shared_bytes(self, layout: Layout) -> int:
        static = self._ask("cuFuncGetAttribute", _SHARED_BYTES, self._function(layout)[0])
        return static + (layout.launch_shared or layout.dynamic_shared)

    def resources(self, layout: Layout) -> Resources:
        (function, _), shared = self._function(layout), layout.launch_shared or layout.dynamic_shared
        registers, local = (self._ask("cuFuncGetAttribute", which, function) for which in (_REGISTERS, _LOCAL_BYTES))
        return Resources(registers, local, self._blocks(function, layout, shared))

    def shared_room(self, layout: Layout) -> int:
        """The most dynamic shared memory that costs the kernel no block per SM."""
        function, limit = self._function(layout)
        blocks = self._blocks(function, layout, layout.dynamic_shared)
        sizes = range(limit // _SHARED_STEP * _SHARED_STEP, 0, -_SHARED_STEP)
        room = next((size for size in sizes if self._blocks(function, layout, size) >= blocks), 0)
        return room if layout.dynamic_shared else max(room - _DYNAMIC_ALIGNMENT, 0)


def most_registers(threads: int, blocks: int) -> int:
    """Of a thread, if so many blocks are to share an SM. Each of its four schedulers has a quarter of the warps."""
    warps = -(-blocks * -(-threads // 32) // 4)
    return min(_SCHEDULER_REGISTERS // warps // 32 // 8 * 8, 255)


@contextmanager
def loaded(adapter: Any, device: Gpu) -> Iterator[Compiled]:
    driver = ctypes.CDLL("libcuda.so.1")
    with device.current():
        if code := driver.cuModuleLoadData(byref(module := c_void_p()), image_of(adapter)):
            raise DeviceError(f"cuModuleLoadData failed with code {code}")
        # Unloading would wait for all running kernels, so the module stays.
        yield Compiled(driver, module, device)


def image_of(adapter: Any) -> bytes:
    """A build's machine code, as `cuModuleLoadData` takes it."""
    library = _library(adapter)
    if (image := _IMAGE.search(library)) is None:
        raise DeviceError("its library holds no machine code")
    return library[image.start() :]


def _library(adapter: Any) -> bytes:
    # On TileLang 0.1.12 an nvrtc adapter that came from the cache has its path only in its generator.
    owners = adapter, getattr(adapter, "lib_generator", None)
    if cached := next(filter(None, (getattr(owner, "libpath", None) for owner in owners)), None):
        return Path(cached).read_bytes()
    return tvm.get_global_func("runtime.ModulePackImportsToTensor")(adapter.rt_mod).numpy().tobytes()
