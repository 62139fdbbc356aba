"""How many samples a warp gets in each part of its life.

An SM takes samples at a fixed rate, whatever number of warps it holds. So a warp gets more of them while a grid starts
and ends, and once other roles have left. The twins' writers tell when that is.
"""

from typing import NamedTuple

import numpy as np

from tl_trace.data.model import Array, TraceData

_STEPS = 32  # of a warp's life
_SMS = 16  # that are looked at


class Occupancy(NamedTuple):
    samples: (
        Array  # for each role: the part of its samples that a warp has had, at even steps from its start to its end
    )
    others: float  # the warps of other blocks that share an SM with a block, on average


def occupancy_of(data: TraceData, kernel: int, warps: Array) -> Occupancy:
    """From the last of the launches that have most blocks recorded. With none, samples are taken to come evenly."""
    launches, described = data.launches, data.kernels[kernel]
    even = np.tile(np.linspace(0, 1, _STEPS + 1), (len(warps), 1))
    own = np.flatnonzero((launches["kernel"] == kernel) & (launches["traced_blocks"] > 0))
    if not len(own):
        return Occupancy(even, 0)
    recorded = launches["traced_blocks"] / np.maximum(launches["blocks"], 1)
    launch = max(own, key=lambda at: (recorded[at], launches["twin"][at] == described.timing_twin, at))
    writers = data.writers.take(data.writers["launch"] == launch)
    role, widths = writers["role"], np.zeros(len(writers))
    for at, count in enumerate(warps):
        widths[role == at] = count * launches["traced_blocks"][launch] / max((role == at).sum(), 1)
    cycles = writers["start"][:, None] + writers["cycles"][:, None] * even[0]
    times = writers["origin_ns"][:, None] + cycles * writers["ns_per_cycle"][:, None]
    blocks = min(
        launches["blocks"][launch] / max(data.run.sm_count, 1),
        described.untraced.blocks_per_sm if described.untraced else 1,
    )
    unseen = max(blocks - 1, 0) * warps.sum() * (1 - recorded[launch])
    samples, block_ns, busy_ns = np.zeros_like(even), 0.0, 0.0
    for sm in np.unique(writers["sm"])[:_SMS]:
        here = writers["sm"] == sm
        edges = np.r_[times[here, 0], times[here, -1]]
        order = np.argsort(edges)
        resident, lengths = np.cumsum(np.r_[widths[here], -widths[here]][order])[:-1], np.diff(edges[order])
        had = np.interp(times[here], edges[order], np.r_[0, np.cumsum(lengths / np.maximum(resident + unseen, 1))])
        known = role[here] < len(warps)
        np.add.at(samples, role[here][known], (had - had[:, :1])[known])
        block_ns, busy_ns = block_ns + resident @ lengths, busy_ns + (resident > 0.5) @ lengths
    samples = np.divide(samples, samples[:, -1:], out=even, where=samples[:, -1:] > 0)
    return Occupancy(samples, max(block_ns / (busy_ns or 1) - warps.sum(), 0) + unseen)
