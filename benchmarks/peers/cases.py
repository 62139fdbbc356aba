"""The work that every profiler is measured on, and what a measurement holds."""

from dataclasses import dataclass, field
from typing import NamedTuple

ROUNDS = 20
UNTRACED, ITSELF = "untraced", "itself"
VECTOR_TILE = 2048  # elements for each block of `add`


class Case(NamedTuple):
    """A shape is M, N, K for a GEMM; batch, heads, length, width for attention; rows, width for a norm."""

    kernel: str
    shape: tuple[int, ...]

    @property
    def ranges(self) -> int:
        """At least as many as all roles of one block pass through."""
        steps = {"gemm": 2 * self.shape[-1] // 64, "roles": 2 * self.shape[-1] // 64}
        return (5 * self.shape[2] // 128 if self.kernel == "attention" else steps.get(self.kernel, 0)) + 3


CASES = {
    "attention large": Case("attention", (4, 16, 4096, 128)),
    "attention small": Case("attention", (1, 16, 1024, 128)),
    "gemm large": Case("gemm", (4096, 4096, 4096)),
    "gemm small": Case("gemm", (1024, 1024, 1024)),
    "roles large": Case("roles", (4096, 4096, 4096)),
    "roles small": Case("roles", (1024, 1024, 1024)),
    "norm large": Case("norm", (16384, 8192)),
    "norm small": Case("norm", (2048, 4096)),
    "add large": Case("add", (1 << 21,)),
    "add small": Case("add", (1 << 16,)),
}
DECODED = CASES["attention large"]  # the launch whose records are decoded against the clock


@dataclass
class Measurement:
    """One profiler on one case. A record is one begin or one end."""

    times: dict[str, list[float]]  # µs in each round: UNTRACED, ITSELF, and each way of tracing that worked
    records: dict[str, int] = field(default_factory=dict)  # of one launch, by way
    remarks: list[str] = field(default_factory=list)
    records_a_second: float | None = None
