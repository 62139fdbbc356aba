"""The call that a twin's host stub makes just before each of its kernels starts."""

import ctypes
import struct
import threading
import traceback
from dataclasses import dataclass
from typing import Any

import tvm_ffi

from tl_trace.data.notes.recording import LaunchUnrecorded
from tl_trace.data.record_format import ACQUIRE, LAUNCH_FIELDS
from tl_trace.twins.builder import Acquire

_FIELDS = struct.Struct(f"{len(LAUNCH_FIELDS)}q")
_TIMER = 8 * LAUNCH_FIELDS.index("timer")
_fields_at, _field_at = (ctypes.c_char * _FIELDS.size).from_address, ctypes.c_int64.from_address


@dataclass(slots=True)
class Caller:
    """What a thread's call of a twin tells the host stub's callback."""

    function: Any = None  # the `TracedFunction` whose call is under way
    twin: int = 0
    keep: bool = False  # whether its launches may keep records
    interruption: BaseException | None = None  # what a signal's handler raised, until the call is over


class _Thread(threading.local):
    def __init__(self) -> None:
        self.tuning = False  # this thread's launches are the autotuner's
        self.caller = Caller()


this_thread = _Thread()


def acquire(address: int, *launch: int) -> None:
    """Fills in the `LaunchFields` at an address. `launch` is the kernel's index, its grid and its scalars."""
    caller = this_thread.caller
    try:
        given = caller.function and caller.function.fields(launch, caller.twin, caller.keep)
        if type(given) is int:
            _field_at(address + _TIMER).value = given
        elif given:
            _FIELDS.pack_into(_fields_at(address), 0, *given)
    except BaseException as error:  # the launch goes ahead, and records nothing
        if _is_from_a_handler(error):
            caller.interruption = error
        elif caller.function is not None:
            caller.function.notes[LaunchUnrecorded(str(error))] = None


def _is_from_a_handler(error: BaseException) -> bool:
    """A signal's handler may run anywhere. Unlike our own calls, it is given the frame that it interrupted."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        given = [each for value in frame.f_locals.values() for each in (value if type(value) is tuple else [value])]
        if any(each is frame.f_back for each in given):
            return True
    return not isinstance(error, Exception)


tvm_ffi.register_global_func(ACQUIRE, acquire, override=True)
ACQUIRE_FROM_C = Acquire(lambda arguments, count: acquire(*arguments[:count]))
# A handler can also raise as `acquire` is entered. The exception then crosses the host stub by its name and message.
tvm_ffi.register_error("KeyboardInterrupt", KeyboardInterrupt)
tvm_ffi.register_error("SystemExit", SystemExit)


def exit_code(message: Any) -> Any:
    """That of a `SystemExit` which has crossed the host stub as text."""
    return None if message in ("", "None") else int(message) if str(message).lstrip("-").isdecimal() else message
