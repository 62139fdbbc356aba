"""Times variants of a launch against each other on the GPU, in shuffled rounds."""

import random
import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch

_HEAD_START_CYCLES = 600_000  # the GPU idles this long first, so that the host has queued the launches by then


class Variant(NamedTuple):
    launch: Callable[[], Any]
    around: Callable[[], AbstractContextManager[Any]] = nullcontext


def interleaved(variants: Mapping[Hashable, Variant], rounds: int = 60, launches: int = 3) -> dict[Any, list[float]]:
    """Microseconds per launch in each round: `launches` back to back between two events, after one to warm up."""
    times: dict[Any, list[float]] = {name: [] for name in variants}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(variants), len(variants)):
            launch, around = variants[name]
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            time.sleep(0.002)  # keeps the card below its power limit, where clocks wander
            with around():
                torch.cuda._sleep(_HEAD_START_CYCLES)
                launch()
                start.record()
                for _ in range(launches):
                    launch()
                end.record()
                end.synchronize()
            times[name].append(start.elapsed_time(end) * 1e3 / launches)
    return times


def slowdown(times: list[float], base: list[float]) -> float:
    return statistics.median(times) / statistics.median(base) - 1
