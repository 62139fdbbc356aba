"""Kernels whose limit is known by construction, from benchmarks/known_limits.py: as recorded on an H100, and live."""

from pathlib import Path

import pytest

from tests.report.shapes import analysis

FIXTURES = Path(__file__).parents[1] / "fixtures" / "limits"
LIMITS = ["loads", "mma", "softmax", "straggler", "last_wave", "balanced"]


@pytest.mark.gpu
@pytest.mark.parametrize("limit", LIMITS)
def test_a_live_kernel_gets_its_verdict(limit):
    from benchmarks import known_limits

    launch, _ = known_limits.prepare(limit)
    verdict = analysis(known_limits.record(launch).data)["verdict"]
    assert verdict["limit"] == limit, verdict["sentences"]
