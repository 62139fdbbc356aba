"""The launches whose records are being kept, and the thinning that holds them under the memory cap.

Launch n of a kernel is kept while frac(n * golden ratio) is below a threshold, which halves when room runs out. What
is left is always spread evenly over the run, and does not fall in step with a program's own period.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from tl_trace.recording.devices import Cpu
from tl_trace.slots import Plan

MOST_LAUNCHES = 1024  # kept per kernel
_GOLDEN, _ALL = 0x9E3779B1, 1 << 32


class Kept(NamedTuple):
    kernel: int  # within its function
    number: int
    ordinal: int  # among its function's launches
    plan: Plan
    stamp: int
    priority: int
    device: Cpu
    stream: int
    address: int


@dataclass(eq=False)
class Sample:
    """The kept launches of one function."""

    kernels: int
    kept: list[Kept] = field(default_factory=list)
    threshold: int = _ALL
    offered: int = 0
    size: int = 0

    def offer(self) -> int | None:
        """The next launch's priority, or None if it is not in the sample."""
        priority = self.offered * _GOLDEN % _ALL
        self.offered += 1
        return priority if priority < self.threshold else None

    @property
    def thinned(self) -> bool:
        return self.threshold < _ALL


class Ledger:
    def __init__(self, cap: int) -> None:
        self.cap, self.used = cap, 0
        self.samples: list[Sample] = []

    def keep(self, sample: Sample, launch: Kept) -> None:
        size = launch.plan.size
        sample.kept.append(launch)
        sample.size += size
        self.used += size

    def make_room(self, sample: Sample, priority: int, size: int) -> int:
        """Thins the largest samples until `size` more bytes fit, or none has launches to spare. Gives what is free."""
        while priority < sample.threshold and len(sample.kept) >= MOST_LAUNCHES * sample.kernels:
            self._thin(sample)
        while priority < sample.threshold and self.used + size > self.cap:
            spare = [
                each
                for each in self.samples
                if len(each.kept) > each.kernels or (each is sample and each.kept and priority)
            ]
            spare = [each for each in spare if each.threshold > 1]
            if not spare:
                break
            self._thin(max(spare, key=lambda each: each.size))
        return self.cap - self.used

    def _thin(self, sample: Sample) -> None:
        sample.threshold = max(sample.threshold // 2, 1)
        self.release(sample, sample.threshold)

    def release(self, sample: Sample, threshold: int = 0) -> None:
        """Gives back the memory of the launches at or above a threshold; with none, of all, once the device is idle."""
        kept, sizes = [], Counter[bool]()
        for launch in sample.kept:
            # Freeing on a stream under capture would become part of the user's graph.
            stays = launch.priority < threshold or (threshold > 0 and launch.device.is_capturing(launch.stream))
            if stays:
                kept.append(launch)
            else:
                launch.device.free(launch.address, launch.stream if threshold else 0)  # streams may be gone by the end
            sizes[stays] += launch.plan.size
        sample.kept, sample.size = kept, sizes[True]
        self.used -= sizes[False]
