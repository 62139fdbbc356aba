"""Kernels whose limit is known by construction, from benchmarks/verdicts.py: as recorded on an H100, and live."""

from pathlib import Path

import pytest

import tl_trace
from tests.report.shapes import analysis

FIXTURES = Path(__file__).parents[1] / "fixtures" / "limits"
LIMITS = ["loads", "mma", "softmax", "straggler", "last_wave", "balanced"]


@pytest.mark.gpu
@pytest.mark.parametrize("limit", LIMITS)
def test_a_live_kernel_gets_its_verdict(limit):
    from benchmarks import verdicts

    launch, _ = verdicts.prepare(limit)
    verdict = analysis(verdicts.record(launch).data)["verdict"]
    assert verdict["limit"] == limit, verdict["sentences"]
