"""Hardware samples: where the GPU found a kernel's warps, and what held them there.

    row of SAMPLES >-- place >-- sampled site, in each role that runs the place

A sample names an instruction, never a warp or a block. Roles differ by their code, so a place that several roles run
is one place. A stall is counted at the instruction that caused it, not at the one that had to wait.
"""

from dataclasses import dataclass
from typing import Literal

import pyarrow as pa

FEWEST_SAMPLES = 200  # of a build, a kernel or a role; fewer give no shares

Reason = Literal[
    "issuing",
    "global_memory",
    "shared_memory",
    "tensor_cores",
    "exponential_unit",
    "spills",
    "barrier",
    "mbarrier",
    "arithmetic",
    "shuffle",
    "constants",
    "instruction_fetch",
    "other",
]
REASON_WORDS: dict[Reason, str] = {
    "issuing": "issuing",
    "global_memory": "waiting for global memory",
    "shared_memory": "waiting for shared memory",
    "tensor_cores": "waiting for the tensor cores",
    "exponential_unit": "waiting for the exponential unit",
    "spills": "waiting for spilled registers",
    "barrier": "waiting at a barrier",
    "mbarrier": "waiting at an mbarrier",
    "arithmetic": "waiting for arithmetic",
    "shuffle": "waiting for a shuffle",
    "constants": "waiting for parameters and constants",
    "instruction_fetch": "waiting for branches and instruction fetch",
    "other": "waiting for something else",
}

# A row per kernel, pair of places, generated line, opcode and reason, sorted by kernel.
SAMPLES = pa.schema(
    [
        ("kernel", pa.int32()),
        ("place", pa.int32()),  # of the cause: an index into its kernel's `sampled.places`, or -1
        ("held_at", pa.int32()),  # likewise: where the warp stood, such as at a load's first use; -1 once it had left
        ("generated_line", pa.int32()),  # of the user's own build's CUDA source; 0 for none, as in recording code
        ("instruction", pa.string()),  # the opcode, such as "LDG"
        ("reason", pa.string()),  # a `Reason`
        ("count", pa.int64()),
    ]
)


@dataclass(frozen=True)
class Place:
    """Code that comes from one Python line and lies in one range."""

    file: str
    line: int  # 0 where unknown
    roles: tuple[int, ...]  # those that run it, as indices into the kernel's roles
    sites: tuple[int, ...]  # in each of those, the innermost range or wait: an index into the sampled sites, or -1
    idle: int = 0  # warps that run it and have no role, as the rest of a producer's warpgroup does until it leaves
    # Where only some of a role's warps run it, as under `if tx < 32`: in each of its roles, the part of the warps that
    # do, and the part of the twins' writers.
    warps: tuple[float, ...] = ()
    writers: tuple[float, ...] = ()


@dataclass(frozen=True)
class SampledCode:
    """What a kernel's rows of `SAMPLES` refer to. A kernel without a twin has only `generated`."""

    places: tuple[Place, ...] = ()
    warps: tuple[int, ...] = ()  # of each role, in one block
    generated: tuple[tuple[int, str], ...] = ()  # the number and text of each generated line that has samples


@dataclass(frozen=True)
class Sampling:
    """How sampling went. Where it was refused, a note of the run says why."""

    windows: int = 0  # that were closed and read
    seconds: float = 0.0  # for which it was on
    taken: int = 0  # samples of any kernel, TileLang's or not
    lost: int = 0  # samples that the hardware dropped
    lost_windows: int = 0  # windows that overran the hardware's buffer, and gave nothing
