"""Twins' costs and kernels' times from durations whose truth is known."""

import numpy as np
import pytest

from tl_trace.data.launch_times import cost_of, is_sure, times_of
from tl_trace.data.model import DURATIONS, Columns, Kernel, Run, TraceData, Twin
from tl_trace.decoding.twin_costs import with_durations
from tl_trace.recording.duration_log import DurationLog
from tl_trace.recording.twin_schedule import TwinSchedule

DETAILED_AT = [0, 3, 7, 12, 17, 81, 146]
WORK = {
    "steady": lambda n: 50_000 + 0 * n,
    "a long one in eight": lambda n: np.where(n % 8 == 3, 900_000, 20_000),
    "layers of a model": lambda n: 10_000 * (1 + n % 13),
    "a growing sequence": lambda n: 20_000 + 300 * n,
}


def durations(work, costs, at, shape=None):
    index = np.arange(len(work))
    twin = sum(number * np.isin(index, own) for number, own in enumerate(at, 1))
    ns = work * (1 + np.array([0, *costs])[twin]) * np.random.default_rng(0).normal(1, 0.003, len(work))
    ns[0] *= 3  # cold
    return Columns(
        DURATIONS, index=index, twin=twin, shape=0 * index if shape is None else shape, count=0 * index + 1, total_ns=ns
    )


def measured(table, *names):
    kernel = Kernel("k", launch_count=len(table), twins=tuple(Twin(name, "auto") for name in names))
    return with_durations(TraceData(Run(), (kernel,)), table)


@pytest.mark.parametrize("name", WORK)
@pytest.mark.parametrize("cost", [0.0, 0.04, 1.1])
def test_a_twins_cost_is_found_among_launches_of_unequal_work(name, cost):
    work = WORK[name](np.arange(200))
    data = measured(durations(work, [cost], [DETAILED_AT]), "light", "detailed")
    times = times_of(data, 0)
    assert data.kernels[0].twins[1].cost == pytest.approx(cost, abs=0.012)
    cold = 2 * work[0]  # the first launch is like no other, so some of its cost may be left in it
    assert 0.997 * work.sum() + cold <= times.total_ns <= 1.003 * work.sum() + cold * (1 + 1.5 * cost)
    assert times.median_ns == pytest.approx(np.median(work), rel=0.02)


def test_shapes_are_compared_with_their_own_kind_or_else_their_neighbours():
    shape = np.random.default_rng(1).integers(3, size=200)
    assert cost_of(durations(1e4 * 5.0**shape, [0.2], [DETAILED_AT], shape), 1, 0)[0] == pytest.approx(0.2, abs=0.01)
    growing = np.arange(200)
    assert cost_of(durations(1e5 + 100 * growing, [0.2], [DETAILED_AT], growing), 1, 0)[0] == pytest.approx(
        0.2, abs=0.01
    )


def test_work_that_cannot_be_predicted_shows_in_the_error():
    work = np.random.default_rng(2).uniform(1e4, 1e5, 200)
    cost, error = cost_of(durations(work, [0.1], [DETAILED_AT]), 1, 0)
    assert error > 0.1 and abs(cost - 0.1) < 3 * error


def test_a_cold_first_launch_is_no_cost():
    assert cost_of(durations(np.full(3, 1e4), [0.0], [[0]]), 1, 0) is None


@pytest.mark.parametrize("markers, timing", [(0.3, "bare"), (0.002, "light")])
def test_costly_markers_leave_the_time_to_the_bare_twin(markers, timing):
    table = durations(np.full(50, 1e5 * (1 + markers)), [1 / (1 + markers) - 1, 0.1], [[1, 4, 6, 10], [0, 3, 7]])
    data = measured(table, "light", "bare", "detailed")
    (kernel,) = data.kernels
    assert kernel.twins[kernel.timing_twin].name == timing
    assert times_of(data, 0).median_ns == pytest.approx(1e5, rel=0.005)


def test_a_long_run_keeps_an_exact_total_in_bounded_memory():
    log, random, total = DurationLog(), np.random.default_rng(3), 0
    for first in range(0, 1_000_000, 500):
        ns = (random.lognormal(10, 0.5, 500)).astype(np.int64)
        log.add(first + np.arange(500), np.zeros(500, int), random.integers(2, size=500), ns)
        total += int(ns.sum())
    table = log.table()
    assert (table["count"].sum(), table["total_ns"].sum()) == (1_000_000, total) and len(table) < 6000
    data = TraceData(Run(detail="markers"), (Kernel("k", launch_count=1_000_000),), durations=table)
    assert times_of(data, 0).median_ns == pytest.approx(np.exp(10), rel=0.005)


def test_neighbours_that_something_held_up_do_not_make_a_twin_look_fast():
    work = np.full(100, 5e5)
    work[[1, 2, 4]] *= 2.5
    assert cost_of(durations(work, [0.1], [[0, 3]]), 1, 0)[0] == pytest.approx(0.1, abs=0.01)


def test_a_cost_measured_on_short_launches_is_not_taken_off_a_long_one():
    table = durations(np.full(200, 1000.0), [1.0], [DETAILED_AT])
    table["total_ns"][0] = 60_000_000
    times = times_of(measured(table, "light", "detailed"), 0)
    assert times.total_ns == pytest.approx(60_199_000, rel=1e-3) and times.bounded_share > 0.99


@pytest.mark.parametrize("costs", [1.0, 1.06], ids=["a fixed cost", "a proportion"])
def test_a_long_undisturbed_launch_tells_what_a_twin_costs_another(costs):
    table = durations(np.full(200, 1000.0), [0.06], [DETAILED_AT])
    table["total_ns"][[DETAILED_AT[2], 100]] = 50_000_000 * costs - 200, 50_000_000
    assert times_of(measured(table, "light", "detailed"), 0).total_ns == pytest.approx(100_200_000, rel=1e-3)


def scheduled(work, cost, by_shape=False):
    """The detailed twin and the times of launches of so many µs, each on the twin that a capture would choose."""
    schedule, work = TwinSchedule([None], False), 1000 * np.array(work)
    twins = [schedule.choose(*(int(ns), int(ns).bit_length()) * by_shape) for ns in work]
    table = durations(work, [cost], [np.flatnonzero(twins)], np.unique(work, return_inverse=True)[1] * by_shape)
    table["total_ns"][0] /= 3
    data = measured(table, "light", "detailed")
    return data.kernels[0].twins[1], times_of(data, 0)


@pytest.mark.parametrize("sizes", [range(10, 40), range(100, 150), range(60, 10, -2), range(200, 10, -1)])
@pytest.mark.parametrize("cost", [0.0, 0.3])
def test_shapes_that_grow_or_shrink_are_no_cost(sizes, cost):
    twin, times = scheduled(sizes, cost, by_shape=True)
    assert twin.cost == pytest.approx(cost, abs=0.04)  # neighbours differ by up to 8%
    over = times.median_ns / np.median(sizes) / 1000 - 1, times.total_ns / sum(sizes) / 1000 - 1
    assert -0.02 < over[0] < 0.02 + cost * times.median_is_bound
    assert -0.01 < over[1] < 0.01 + cost * times.bounded_share


@pytest.mark.parametrize(
    "work",
    [
        [200, 200, 200, 900] * 2,
        [200, 600, 200, 600, 200],
        [900, 200, 300] * 2,
        [900, 200, 200] * 2,
        [200, 900, 900] * 2,
        np.random.default_rng(4).integers(100, 900, 100),
    ],
)
def test_a_cost_that_may_be_other_work_is_not_taken_off(work):
    twin, times = scheduled(work, 0.0)
    assert twin.cost is not None and not is_sure(twin.cost, twin.cost_error)
    assert times.total_ns == pytest.approx(1000 * sum(work), rel=0.01) and times.bounded_share > 0.02


@pytest.mark.parametrize("shapes, is_bound", [(10, True), (30, False)])
def test_a_median_among_detailed_launches_of_unknown_cost_is_an_upper_bound(shapes, is_bound):
    times = scheduled(range(20, 20 + shapes), 0.3, by_shape=True)[1]
    assert times.median_is_bound == is_bound and not times.upper_bound


@pytest.mark.parametrize("chosen", [range(4200, 4203), range(20_000, 20_010), [0, 9000, 9001]])
def test_a_twin_that_first_runs_late_is_compared_with_its_neighbours(chosen):
    work = 1e5 + 5 * np.arange(30_000)
    table, log = durations(work, [0.2], [chosen]), DurationLog()
    for first in range(0, len(work), 100):
        log.add(*(table[name][first : first + 100] for name in ("index", "twin", "shape", "total_ns")))
        log.table()
    assert cost_of(log.table(), 1, 0)[0] == pytest.approx(0.2, abs=0.01) and len(log.table()) < 6000
