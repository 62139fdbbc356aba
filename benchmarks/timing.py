"""Times variants of a launch against each other on the GPU, in shuffled rounds."""

import random
import statistics
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch

_HEAD_START_CYCLES = 4_000_000  # the pause also keeps the card below its power limit, where clocks wander
_SHORT_US, _FEW_LAUNCHES, _MANY_LAUNCHES = 50, 3, 16


class Variant(NamedTuple):
    launch: Callable[[], Any]
    around: Callable[[], AbstractContextManager[Any]] = nullcontext


def interleaved(variants: Mapping[Hashable, Variant], rounds: int = 60) -> dict[Any, list[float]]:
    """Microseconds per launch in each round."""
    is_short = _time(next(iter(variants.values())), _FEW_LAUNCHES) < _SHORT_US
    times: dict[Any, list[float]] = {name: [] for name in variants}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(variants), len(variants)):
            times[name].append(_time(variants[name], _MANY_LAUNCHES if is_short else _FEW_LAUNCHES))
    return times


def _time(variant: Variant, launches: int) -> float:
    """Launches back to back between two events, after one to warm up. The GPU idles until the host has queued all."""
    for doublings in range(8):
        idle, start, end = (torch.cuda.Event(enable_timing=True) for _ in range(3))
        with variant.around():
            torch.cuda._sleep(_HEAD_START_CYCLES << doublings)
            idle.record()
            variant.launch()
            start.record()
            for _ in range(launches):
                variant.launch()
            end.record()
            in_time = not idle.query()
            end.synchronize()
        if in_time:
            return start.elapsed_time(end) * 1e3 / launches
    raise RuntimeError("the host cannot get ahead of the GPU: the launch waits for it")


def slowdown(times: list[float], base: list[float]) -> float:
    return statistics.median(times) / statistics.median(base) - 1
