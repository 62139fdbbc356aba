"""Kernels whose limit is known by construction, from benchmarks/known_limits.py: as recorded on an H200, and live."""

from pathlib import Path

import pytest

import tl_trace
from tests.report.shapes import analysis

FIXTURES = Path(__file__).parents[1] / "fixtures" / "limits"
LIMITS = ["loads", "mma", "softmax", "straggler", "last_wave", "balanced"]


def recorded(name):
    return tl_trace.load(FIXTURES / f"{name}.tltrace").data


@pytest.mark.parametrize("name, limit", [("example_gemm", "mma"), ("example_attention", "balanced")])
def test_open_barriers_are_not_taken_for_late_loads(name, limit):
    """A few blocks of the examples. The GEMM's waits read 14% of its time, nearly all on barriers already open."""
    verdict = analysis(recorded(name))["verdict"]
    assert (verdict["limit"], verdict["role"]) == (limit, "consumer")
    assert verdict["sentences"][1].startswith("Loads arrive in time")


@pytest.mark.gpu
@pytest.mark.parametrize("limit", LIMITS)
def test_a_live_kernel_gets_its_verdict(limit):
    from benchmarks import known_limits

    launch, _ = known_limits.prepare(limit)
    verdict = analysis(known_limits.record(launch).data)["verdict"]
    assert verdict["limit"] == limit, verdict["sentences"]
