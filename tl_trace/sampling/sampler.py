"""What a capture asks of hardware sampling: to start, to stop, and to say why it cannot."""

import ctypes
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache

import torch

from tl_trace.data.notes.note import Note
from tl_trace.data.notes.samples import Refusal, Refused, SamplesLost
from tl_trace.devices import cupti_library
from tl_trace.errors import TraceError
from tl_trace.passes import sass
from tl_trace.sampling import cupti, saved_code
from tl_trace.sampling.counters import Counters, Libraries, comes_to_rest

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

_lock = threading.Lock()


class Sampler:
    """One capture's samples. Nothing here raises into the program."""

    def __init__(self) -> None:
        self.readouts: dict[str, cupti.Readout] = {}  # by candidate
        self.notes: dict[Note, None] = {}
        self.code: dict[cupti.Function, list[sass.Instruction]] = {}  # of the functions that were sampled
        self._held: dict[int, cupti.Readout] = {}  # by device
        self.put_off = False
        self._refused: set[int] = set()
        self._read_ahead = 0

    def start(
        self, device: int, candidate: str = "", capturing: bool = False, image: Callable[[], bytes] | None = None
    ) -> None:
        """Call it before each function's first launch. The first call waits for the device, and takes about 0.2 s.

        That cannot be while some thread is `capturing` a CUDA graph: it then sets `put_off`, and wants another call.
        `image` gives the build that will run most.
        """
        with _lock:
            if device in self._refused:
                return
            if refused := _refused_beforehand():
                return self._refuse(device, refused)
            if image is not None and self._read_ahead < sass.READ_AHEAD:  # so that the capture's end need not wait
                self._read_ahead += 1
                with suppress(TraceError, OSError):  # which is told when the samples are read
                    saved_code.read_ahead(sass.cubins_in(image())[:1])
            readout = self.readouts.get(candidate) or cupti.Readout()
            earlier = self._held.get(device)
            self.put_off = capturing and earlier is not readout
            if capturing or earlier is readout:
                return
            try:
                if not comes_to_rest(_libraries().driver, device):
                    return self._refuse(device, Refused("running"))
                _counters(device).add(readout)
            except OSError as error:
                return self._refuse(device, Refused("cupti", str(error)))
            except cupti.CuptiError as error:
                why = _REFUSALS.get(error.name.removeprefix("CUPTI_ERROR_"))
                why = "mig" if why != "permission" and " MIG " in torch.cuda.get_device_name(device) else why
                return self._refuse(device, Refused(why) if why else Refused("error", str(error)))
            if earlier is not None:
                _counters(device).remove(earlier)
            self.readouts[candidate] = self._held[device] = readout

    def stop(self) -> None:
        """It waits for the devices, so no graph may be under capture."""
        with _lock:
            while self._held:
                device, readout = self._held.popitem()
                _counters(device).remove(readout)
            for readout in self.readouts.values():
                if readout.failure or readout.tally.lost_windows:
                    self.notes[SamplesLost(readout.failure or "CUPTI did not decode them as fast as they came")] = None
                elif (tally := readout.tally).lost > _MOST_LOST * tally.taken:
                    self.notes[SamplesLost(f"the hardware dropped {tally.lost:,} of {tally.taken:,}")] = None

    @property
    def is_sampling(self) -> bool:
        return bool(self._held)

    def crc_of(self, cubin: bytes) -> int:
        return cupti.crc_of(_libraries().cupti, cubin)

    def _refuse(self, device: int, note: Refused) -> None:
        self._refused.add(device)
        self.put_off = False
        self.notes[note] = None


def _refused_beforehand() -> Refused | None:
    if torch.version.hip:
        return Refused("amd")
    if any(os.environ.get(name) for name in _UNDER_NSIGHT):
        return Refused("profiler")
    return Refused("teardown") if os.environ.get("TEARDOWN_CUPTI") == "1" else None


@cache
def _libraries() -> Libraries:
    return Libraries(cupti_library(), ctypes.CDLL("libcuda.so.1"), ctypes.PyDLL("libcuda.so.1"), ctypes.PyDLL(None))


@cache
def _counters(device: int) -> Counters:
    return Counters(_libraries(), device)
