"""Notes on hardware samples."""

from typing import Literal

from tl_trace.data.notes.note import Note

Refusal = Literal[
    "permission", "cupti", "busy", "running", "profiler", "teardown", "mig", "virtual", "card", "driver", "amd", "error"
]
_REMEDIES: dict[Refusal, str] = {
    "permission": "the driver keeps the GPU's counters for administrators. Run with CAP_SYS_ADMIN, or load the driver "
    "with NVreg_RestrictProfilingToAdminUsers=0",
    "cupti": "CUPTI was not found. torch's CUDA wheels bring it; or put the toolkit's libcupti on LD_LIBRARY_PATH",
    "busy": "another process held the GPU's counters. Stop it, such as ncu, DCGM or another rank on this card",
    "running": "they can start only while the GPU and the program's other threads are idle, which they never were. "
    "Start the capture before a kernel or a thread's call that runs for seconds",
    "profiler": "the program runs under Nsight, which needs the GPU's counters. Run it without",
    "teardown": "with TEARDOWN_CUPTI=1, torch's profiler would shut CUPTI down under them. Unset it",
    "mig": "CUPTI does not sample this MIG instance. Use a whole card",
    "virtual": "CUPTI does not sample this virtual or confidential GPU. Have profiling enabled for it",
    "card": "CUPTI does not sample this card or driver. It needs compute capability 7.0, and a driver as new as itself",
    "driver": "they need a driver for CUDA 12.5 or later",
    "amd": "they are taken through CUPTI, so they need an NVIDIA card",
    "error": "CUPTI failed. See whether Nsight Compute can profile on this machine",
}


class Refused(Note):
    why: Refusal
    detail: str = ""

    def __str__(self) -> str:
        return f"No hardware samples: {_REMEDIES[self.why]}{f' ({self.detail})' if self.detail else ''}."


class SamplesLost(Note):
    problem: str
    wording = "Hardware samples were lost: {problem}."


class SameMachineCode(Note):
    other: str
    wording = (
        "No hardware samples: a sample names only machine code, and CUPTI has one name for its and for that of {other}."
    )


class Unreadable(Note):
    problem: str
    wording = "No hardware samples: its machine code cannot be read, as {problem}."


class UnknownToCupti(Note):
    wording = (
        "No hardware samples: CUPTI did not know its machine code. That happens to code that was loaded before the "
        "process's first capture, if torch.profiler has run by then. Trace first, or in another process."
    )


class BetweenWindows(Note):
    wording = "No hardware samples: it ran only between the windows in which they were taken. Trace a shorter part."


class TooLong(Note):
    wording = "No hardware samples: in so long a window, CUPTI's counts may have overflowed. Trace a few minutes."


class StillSampling(Note):
    wording = "No hardware samples: CUPTI hands them over when a window closes, and this was saved during the first."
