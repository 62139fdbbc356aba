"""The call that a twin's host stub makes just before each of its kernels starts."""

import ctypes
import struct
import threading
import traceback
from collections.abc import Sequence
from typing import Any

import tvm_ffi

from tl_trace.data.notes.recording import LaunchUnrecorded
from tl_trace.data.record_format import ACQUIRE, LAUNCH_FIELDS, LaunchFields
from tl_trace.twins.builder import Acquire

_FIELDS = struct.Struct(f"{len(LAUNCH_FIELDS)}q")
_TIMER = LAUNCH_FIELDS.index("timer")


class _Fields:
    """A `LaunchFields` that a host stub can read."""

    def __init__(self) -> None:
        self._buffer = ctypes.create_string_buffer(_FIELDS.pack(*LaunchFields()), _FIELDS.size)
        self.address, self.values = ctypes.addressof(self._buffer), memoryview(self._buffer).cast("B").cast("q")


_NO_RECORDING = _Fields()


class Caller:
    """What a thread's call of a twin and its host stub tell each other."""

    __slots__ = "function", "twin", "keep", "interruption", "_timed", "_recorded"

    def __init__(self) -> None:
        self.function: Any = None  # the `TracedFunction` whose call is under way
        self.twin, self.keep = 0, False  # which twin that runs, and whether its launches may keep records
        self.interruption: BaseException | None = None  # what a signal's handler raised, until the call is over
        self._timed, self._recorded = _Fields(), _Fields()

    def only_timed(self, timer: int) -> int:
        """The address of fields that give a launch a timer and no records."""
        timed = self._timed
        timed.values[_TIMER] = timer
        return timed.address

    def recorded(self, fields: Sequence[int]) -> int:
        _FIELDS.pack_into(self._recorded.values, 0, *fields)
        return self._recorded.address


class _Thread(threading.local):
    def __init__(self) -> None:
        self.tuning = False  # this thread's launches are the autotuner's
        self.caller = Caller()


this_thread = _Thread()


def acquire(*launch: int) -> int:
    """The address of a launch's `LaunchFields`. It is given the kernel's index, its grid and its scalars."""
    caller = this_thread.caller
    try:
        if caller.function is not None and (address := caller.function.acquire(launch, caller)):
            return address
    except BaseException as error:  # the launch goes ahead, and records nothing
        if _is_from_a_handler(error):
            caller.interruption = error
        elif caller.function is not None:
            caller.function.notes[LaunchUnrecorded(str(error))] = None
    return _NO_RECORDING.address


def _is_from_a_handler(error: BaseException) -> bool:
    """A signal's handler may run anywhere. Unlike our own calls, it is given the frame that it interrupted."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        given = [each for value in frame.f_locals.values() for each in (value if type(value) is tuple else [value])]
        if any(each is frame.f_back for each in given):
            return True
    return not isinstance(error, Exception)


def _acquire_from_c(arguments: Any, count: int) -> int:
    """It answers in the first argument too, since what an interrupted callback returns is undefined."""
    arguments[0] = address = acquire(*arguments[:count])
    return address


tvm_ffi.register_global_func(ACQUIRE, acquire, override=True)
ACQUIRE_FROM_C = Acquire(_acquire_from_c)
# A handler can also raise as `acquire` is entered. The exception then crosses the host stub by its name and message.
tvm_ffi.register_error("KeyboardInterrupt", KeyboardInterrupt)
tvm_ffi.register_error("SystemExit", SystemExit)


def exit_code(message: Any) -> Any:
    """That of a `SystemExit` which has crossed the host stub as text."""
    return None if message in ("", "None") else int(message) if str(message).lstrip("-").isdecimal() else message
