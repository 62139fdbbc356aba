"""What the host tells a launch."""

import numpy as np

from tl_trace.data.record_format import choosing


def test_just_the_chosen_blocks_get_rows_and_in_order():
    random, most = np.random.default_rng(0), 2**32 - 1
    for step in [*range(1, 70), 96, 1000, 2**20, 3 * 2**29, 2**31 + 1]:
        for first in 0, 1, int(random.integers(2000)), most - 1500:
            chosen = range(first, most, step)[: random.integers(1, 2**32)]
            fields = choosing(chosen)
            blocks = np.r_[:3000, most - 3000 : most, chosen[-1], random.integers(most, size=1000)].astype(np.uint32)
            scaled = blocks * np.uint32(fields["scale"]) + np.uint32(fields["offset"])
            rows = scaled >> np.uint32(fields["shift"]) | scaled << np.uint32(-fields["shift"] % 32)
            found = rows < fields["count"]
            distance = blocks.astype(np.int64) - first
            assert (found == ((distance >= 0) & (distance % step == 0) & (blocks <= chosen[-1]))).all()
            assert (rows[found] == distance[found] // step).all()
