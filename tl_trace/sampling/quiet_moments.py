"""Makes CUPTI's calls at a moment when the GPU is idle and no other thread can give it work.

To start or stop sampling, CUPTI takes a lock of its own and then the driver's. A launch, a copy or a graph's replay
takes the same two in the other order, so the two threads deadlock, whether the GPU is busy or not. Queries are safe.

Python's threads are kept out by the GIL, once each has come back from the call that it is in. torch's autograd threads
need no GIL, so they are waited for too.
"""

import ctypes
import operator
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from ctypes import byref, c_void_p
from typing import Any

from tl_trace.errors import TraceError

_NOT_READY, _NO_TIMING = 600, 2  # the driver's
_FIRST_HOLD, _LONGEST_HOLD = 0.02, 1.0  # seconds for which the other threads are kept waiting at a time
_NAP = 0.0005
_STATE, _THREADS = 0, 17  # the fields of /proc/PID/stat after the name

_libc = ctypes.PyDLL(None)  # its calls keep the GIL, as Python's own sleep and reads would not


class NoQuietMoment(TraceError):
    def __init__(self) -> None:
        super().__init__("a kernel or another thread kept running")


class QuietMoments:
    """Those of one context, which must be current. The `driver`'s calls must keep the GIL."""

    def __init__(self, driver: Any, context: c_void_p) -> None:
        self._driver, self._context, self._event = driver, context, c_void_p()
        driver.cuEventCreate(byref(self._event), _NO_TIMING)

    def make(self, calls: Sequence[Callable[[], int]], patience: float) -> list[int]:
        """The calls must be of C functions that keep the GIL. A running kernel may be waiting for the very launch that
        this holds up, so after `patience` seconds it raises `NoQuietMoment`."""
        deadline, hold = time.monotonic() + patience, _FIRST_HOLD
        while time.monotonic() < deadline and self._comes_to_rest(deadline, time.sleep):
            if (results := self._try(calls, hold)) is not None:
                return results
            hold = min(2 * hold, _LONGEST_HOLD)
            time.sleep(_NAP)
        raise NoQuietMoment

    def _try(self, calls: Sequence[Callable[[], int]], hold: float) -> list[int] | None:
        threads, usual = os.listdir("/proc/self/task"), sys.getswitchinterval()
        autograd = {int(thread) for thread in threads if _stat(thread)[0].startswith(b"pt_autograd")}
        sys.setswitchinterval(2 * hold + usual)
        try:
            _nap(usual + _NAP)  # a thread that was already waiting for the GIL asks for it by now, and no more after
            deadline = time.monotonic() + hold
            others = ({each.native_id for each in threading.enumerate()} | autograd) - {threading.get_native_id()}
            while time.monotonic() < deadline:
                quiet = _are_asleep(others) and self._comes_to_rest(deadline, _nap)
                _nap(_NAP)
                if not (own := _stat(threading.get_native_id())[1]) or int(own[_THREADS]) > len(threads):
                    break  # there is a thread that we do not know
                if quiet and _are_asleep(others) and time.monotonic() < deadline:
                    return list(map(operator.call, calls))  # with no bytecode between them, at which the GIL could go
            return None
        finally:
            sys.setswitchinterval(usual)

    def _comes_to_rest(self, deadline: float, sleep: Callable[[float], object]) -> bool:
        """Whether all that is queued now ends in time. After a fault nothing runs any more."""
        self._driver.cuCtxRecordEvent(self._context, self._event)
        while self._driver.cuEventQuery(self._event) == _NOT_READY:
            if time.monotonic() > deadline:
                return False
            sleep(_NAP)
        return True


def _nap(seconds: float) -> None:
    _libc.usleep(round(seconds * 1e6))


def _are_asleep(threads: Iterable[int | None]) -> bool:
    return all(fields[_STATE] not in b"RD" for _, fields in map(_stat, threads) if fields)


def _stat(thread: object) -> tuple[bytes, list[bytes]]:
    """A thread's name and the fields after it; nothing if it has ended."""
    text = ctypes.create_string_buffer(512)
    if (file := _libc.open(f"/proc/self/task/{thread}/stat".encode(), os.O_RDONLY | os.O_CLOEXEC)) >= 0:
        _libc.read(file, text, len(text) - 1)
        _libc.close(file)
    name, _, fields = text.value.partition(b"(")[2].rpartition(b")")
    return name, fields.split()
