"""Matches the waits in machine code with those of the source, by their order.

Where a loop is unrolled, ptxas's table gives a helper's instructions to the line that called that helper last. But
waits are never reordered: they come as in the source, with loops repeated. So the table only votes, and the cheapest
path through the source's waits decides.
"""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from tl_trace.data.model import Array

_LOOP = re.compile(r"\s*(for|while) \(.*\{")
# What it costs to go from one wait to another.
_NEXT, _NEXT_ITERATION, _UNTAKEN, _SKIP, _ELSEWHERE = 0.0, 0.25, 0.1, 1.5, 2.5
# ... and to overrule the table, or the code that follows the wait, or to leave that code's loop, as for another role's.
_AGAINST_TABLE, _AGAINST_NEIGHBOURS, _IN_ANOTHER_LOOP = 1.0, 0.6, 5.0


def matched(own: Sequence[int], below: Sequence[int], waits: Sequence[int], texts: Sequence[str]) -> list[int]:
    """One of the lines `waits` for each wait of the machine code.

    `own` has the table's line for each, and `below` the line of the code that follows it.
    """
    if not own or not waits:
        return list(own)
    loops = [loop for loop in loops_before(texts, waits[-1]) if any(line in loop for line in waits)]
    lines, steps = np.array(waits), _steps(waits, loops, texts)

    def outermost(line: int) -> int:
        return next((loop.start for loop in loops if line in loop), 0)

    nests = np.array(list(map(outermost, waits)))
    costs, ways = np.zeros(len(waits)), []
    for nth, (line, later) in enumerate(zip(own, below, strict=True)):
        if nth:
            totals = costs[:, None] + steps
            ways.append(totals.argmin(0))
            costs = totals.min(0)
        above = lines[lines <= later].max(initial=0)
        costs = costs + _AGAINST_TABLE * (lines != line) + _AGAINST_NEIGHBOURS * (lines != above)
        if nest := outermost(later):
            costs += _IN_ANOTHER_LOOP * ((nests != nest) & (nests != 0))
    path = [int(costs.argmin())]
    for way in reversed(ways):
        path.append(int(way[path[-1]]))
    return [waits[at] for at in reversed(path)]


def loops_before(texts: Sequence[str], until: int) -> Iterator[range]:
    """The lines of each loop that starts before a line, outer ones first."""
    for start in (number for number in range(until) if _LOOP.fullmatch(texts[number])):
        closing = texts[start].removesuffix(texts[start].lstrip()) + "}"
        yield range(start, next((number for number in range(start, len(texts)) if texts[number] == closing), start))


def _steps(waits: Sequence[int], loops: list[range], texts: Sequence[str]) -> Array:
    steps = np.where(np.tri(len(waits), dtype=bool), _ELSEWHERE, _SKIP)
    np.fill_diagonal(steps[:, 1:], _NEXT)
    for loop in loops:
        inside = [at for at, line in enumerate(waits) if line in loop]
        steps[inside[-1], inside[0]] = _NEXT_ITERATION
    for at, line in enumerate(waits):
        above = (texts[number].strip() for number in range(line - 1, 0, -1))
        if next((text for text in above if not text.startswith("__tlt_")), "").startswith(("if (", "} else")):
            steps = np.minimum(steps, steps[:, [at]] + steps[[at], :] + _UNTAKEN)  # ptxas may have dropped it here
    return steps
