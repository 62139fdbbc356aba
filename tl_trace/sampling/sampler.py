"""A capture's windows of hardware samples: when they open and close, and why there are none.

    first launch of a kernel  |--- 5 s ---|      10 s      |1 s|          20 s          |1 s|   ... up to 2 min apart

In between, other processes can have the counters. CUPTI cannot take them or give them back beside a launch, so the
launch that comes when a window is due does that first.
"""

import ctypes
import math
import os
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch

from tl_trace.data.notes.note import Note
from tl_trace.data.notes.samples import Refusal, Refused, SamplesLost
from tl_trace.devices import cupti_library
from tl_trace.errors import TraceError
from tl_trace.passes import sass, saved_sass
from tl_trace.sampling import cubin_hash, cupti
from tl_trace.sampling.counters import Counters, Libraries
from tl_trace.sampling.quiet_moments import NoQuietMoment

_REFUSALS: dict[str, Refusal] = {
    "INSUFFICIENT_PRIVILEGES": "permission",
    "HARDWARE_BUSY": "busy",
    "MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED": "profiler",
    "MIG_DEVICE_NOT_SUPPORTED": "mig",
    "VIRTUALIZED_DEVICE_NOT_SUPPORTED": "virtual",
    "VIRTUALIZED_DEVICE_INSUFFICIENT_PRIVILEGES": "virtual",
    "CONFIDENTIAL_COMPUTING_NOT_SUPPORTED": "virtual",
    "WSL_DEVICE_NOT_SUPPORTED": "virtual",
    "CMP_DEVICE_NOT_SUPPORTED": "card",
    "NOT_SUPPORTED": "card",
    "NOT_COMPATIBLE": "card",
}
_UNDER_NSIGHT = "NV_COMPUTE_PROFILER_PERFWORKS_DIR", "NSYS_PROFILING_SESSION_ID", "CUDA_INJECTION64_PATH"
_MOST_LOST = 0.01  # of the samples, without a note

_FIRST_WINDOW, _WINDOW, _LONGEST_WINDOW = 5.0, 1.0, 30.0  # seconds
_FEWEST_LAUNCHES = 100  # for which a window stays open, if it is not too long by then
_FIRST_GAP, _LONGEST_GAP = 10.0, 120.0
_LONG_WAIT, _SHORT_WAIT = 5.0, 1.0  # for a quiet moment: at a capture's first kernel and its end, and in between

_lock = threading.RLock()  # a signal's handler may launch
_random = random.Random()  # not the program's, which ranks seed alike
_holders: dict[int, "Sampler"] = {}  # by device: who has its counters


class Sampler:
    """One capture's samples. Nothing here raises into the program, and no call may meet the capture of a CUDA graph."""

    def __init__(self, prefers_own_builds: bool = False) -> None:
        self.prefers_own_builds = prefers_own_builds  # a twin's samples count only where the user's build has none
        self.readouts: dict[str, cupti.Readout] = {}  # by candidate
        self.code: dict[cupti.Function, list[sass.Instruction]] = {}  # of the functions that were sampled
        self.rows: dict[Any, tuple[int, Any]] = {}  # what was last made of a function's samples, and of how many
        self.due = math.inf  # by `time.monotonic`: the next launch from then on is to call `turn` first
        self.has_gaps = False  # some launches were in no window
        self._devices: dict[int, None] = {}  # to be sampled
        self._refusals: dict[int, Refused] = {}  # of the devices that have had no window
        self._had: set[int] = set()  # ... and the others
        self._opened, self._launches = 0.0, 0  # the time and the count of launches when the window last got longer
        self._failure = ""
        self._is_new = False  # a kernel has had no window yet
        self._gap, self._read_ahead = _FIRST_GAP, 0

    def expect(self, device: int, image: Callable[[], bytes] | None = None) -> None:
        """Call it before each function's first launch: a window is then due. `image` gives the build that runs most."""
        with self._contained():
            if refused := _refused_beforehand():
                self._refusals[device] = refused
            elif device in self._devices or device not in self._refusals:
                self._devices[device], self._is_new = None, True
                self.due = self.due if device in self._refusals else 0  # it is tried again in its time
                if image is not None and self._read_ahead < sass.READ_AHEAD:  # so that the capture's end need not wait
                    self._read_ahead += 1
                    with suppress(Exception):  # which is told when the samples are read
                        saved_sass.read_ahead(sass.cubins_in(image())[:1])

    def turn(self, launches: int = 0, candidate: str = "") -> None:
        """Opens or closes a window, if that is `due`. `launches` counts the capture's so far."""
        with self._contained():
            if (now := time.monotonic()) < self.due:
                return
            self.due = now + _FIRST_GAP  # if this is interrupted
            if self._is_new or not self._held():
                self._open(candidate, launches)
            elif launches - self._launches < _FEWEST_LAUNCHES and now - self._opened < _LONGEST_WINDOW:
                self.due = now + _WINDOW
            else:
                self._give_back(_SHORT_WAIT)
                self._pause()

    def follow_loads(self, device: int) -> None:
        """After torch.profiler has run, CUPTI knows only the code that is loaded from this call or a window on."""
        with self._contained(), suppress(TraceError, OSError):  # the window will tell
            if not _refused_beforehand() and hasattr(_libraries().driver, "cuCtxRecordEvent"):
                _counters(device).enable(_SHORT_WAIT)

    def start(self, device: int, candidate: str = "") -> None:
        """Opens a window now, for a caller that makes the launches itself."""
        self.expect(device)
        self.turn(candidate=candidate)
        self.due = math.inf

    def stop(self) -> None:
        with self._contained():
            self._devices.clear()
            self.due = math.inf
            self._give_back(_LONG_WAIT)
            for device in self._held():
                if (counters := _counters(device)).is_open and counters.readout is not None:
                    counters.readout.failure = "a kernel or another thread was still running at the end"

    @property
    def is_sampling(self) -> bool:
        return bool(self._devices and self._held())

    @property
    def notes(self) -> list[Note]:
        said: list[Note] = [*self._refusals.copy().values(), *[SamplesLost(self._failure)] * bool(self._failure)]
        for readout in self.readouts.copy().values():
            if readout.failure or readout.tally.lost_windows:
                late = f"CUPTI decoded {readout.tally.lost_windows} of {readout.tally.windows} windows too slowly"
                said.append(SamplesLost(readout.failure or late))
            elif (tally := readout.tally).lost > _MOST_LOST * tally.taken:
                said.append(SamplesLost(f"the hardware dropped {tally.lost:,} of {tally.taken:,}"))
        return list(dict.fromkeys(said))

    def names_of(self, cubin: bytes) -> list[int]:
        """What CUPTI calls it: if it was loaded after the process's first window opened, and if before."""
        return [cubin_hash.hash_of(cubin), cupti.crc_of(_libraries().cupti, cubin)]

    @contextmanager
    def _contained(self) -> Iterator[None]:
        """What was not foreseen ends the windows, and not the program."""
        with _lock:
            try:
                yield
            except Exception as error:
                self._failure, self.due = f"{type(error).__name__}: {error}", math.inf

    def _held(self) -> list[int]:
        return [device for device, holder in _holders.copy().items() if holder is self and _counters(device).readout]

    def _open(self, candidate: str, launches: int) -> None:
        readout = self.readouts.get(candidate) or cupti.Readout()
        for device in list(self._devices):
            if refused := self._try(device, readout):
                self.has_gaps = True
                if device not in self._had:
                    self._refusals[device] = refused
                if refused.why not in ("busy", "running"):
                    del self._devices[device]
            else:
                if (other := _holders.get(device)) not in (None, self) and other._devices:
                    other.due, other._is_new = 0, True  # an outer capture goes on when it has the launches again
                _holders[device], self.readouts[candidate] = self, readout
                self._had.add(device)
                self._refusals.pop(device, None)
        if self._held():
            self._opened, self._launches = time.monotonic(), launches
            self.due, self._is_new = self._opened + (_FIRST_WINDOW if self._is_new else _WINDOW), False
        else:
            self._pause()

    def _try(self, device: int, readout: cupti.Readout) -> Refused | None:
        try:
            if not hasattr(_libraries().driver, "cuCtxRecordEvent"):
                return Refused("driver")
            _counters(device).open(readout, _SHORT_WAIT if device in {*self._had, *self._refusals} else _LONG_WAIT)
        except NoQuietMoment:
            return Refused("running")
        except OSError as error:
            return Refused("cupti", str(error))
        except cupti.CuptiError as error:
            why = _REFUSALS.get(error.name.removeprefix("CUPTI_ERROR_"))
            why = "mig" if why != "permission" and " MIG " in torch.cuda.get_device_name(device) else why
            return Refused(why) if why else Refused("error", str(error))
        return None

    def _give_back(self, patience: float) -> None:
        for device in self._held():
            with suppress(NoQuietMoment):
                _counters(device).give_back(patience)
                del _holders[device]

    def _pause(self) -> None:
        """Ranks that share a card fall out of step, so each gets its turn."""
        self.due = time.monotonic() + self._gap * _random.uniform(0.75, 1.25) if self._devices else math.inf
        self._gap, self.has_gaps = min(2 * self._gap, _LONGEST_GAP), True


def _refused_beforehand() -> Refused | None:
    if torch.version.hip:
        return Refused("amd")
    if any(os.environ.get(name) for name in _UNDER_NSIGHT):
        return Refused("profiler")
    return Refused("teardown") if os.environ.get("TEARDOWN_CUPTI") == "1" else None


@cache
def _libraries() -> Libraries:
    return Libraries(cupti_library(), ctypes.PyDLL("libcuda.so.1"))


@cache
def _counters(device: int) -> Counters:
    return Counters(_libraries(), device)
