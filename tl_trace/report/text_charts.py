"""Bars, timelines and SM use, drawn in characters so that they also read without colour."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
from rich.cells import cell_len, set_cell_size
from rich.text import Text

from tl_trace.analysis.activities import STALLS
from tl_trace.analysis.block_timeline import Row, Segment, Timeline
from tl_trace.data.formatting import duration, printable
from tl_trace.report.document import Drawing, text

_COLOURS = {"mma": "green", "load": "blue", "store": "cyan", "load wait": "red"}
_COLOURS |= {"softmax": "magenta", "reduce": "magenta", "compute": "magenta"}
_SHORTEST_NAMED = 4  # cells
_EIGHTHS, _LEVELS = " ▏▎▍▌▋▊▉", " ▁▂▃▄▅▆▇█"


def colour(activity: str) -> str:
    return _COLOURS.get(activity, "yellow" if activity in STALLS else "")


def bar(share: float | None, width: int, style: str = "") -> Text:
    full, rest = divmod(round(8 * width * min(1.0, share or 0.0)), 8)
    return text(("█" * full + _EIGHTHS[rest].strip()).ljust(width), style)


def timeline(drawn: Timeline, width: int) -> Drawing:
    """A row per writer. Work is `[name===`, a wait is dots, and time in no range is blank.

    Work that is too short for a name is `=`, or `|` for a load."""
    roles = [printable(row.role).partition(" (warp")[0] for row in drawn.rows]
    labels = [role + f" w{row.warp}" * (roles.count(role) > 1) for role, row in zip(roles, drawn.rows, strict=True)]
    margin = min(max(map(cell_len, labels)), width // 4)
    cells = width - margin - 1
    lines = [
        text(set_cell_size(label, margin) + " ") + _row(row, cells, drawn.duration_ns / cells)
        for label, row in zip(labels, drawn.rows, strict=True)
    ]
    return Drawing([*lines, text(" " * (margin + 1)) + _axis(duration(drawn.duration_ns), cells)])


def _row(row: Row, cells: int, step: float) -> Text:
    segments = _merged(row.segments, step)
    if not segments:
        return Text()
    starts, lengths = np.array([(segment.start_ns, segment.duration_ns) for segment in segments]).T
    middles = (np.arange(cells) + 0.5) * step
    latest = np.searchsorted(starts, middles, "right") - 1
    owners = np.where((latest >= 0) & (middles < (starts + lengths)[latest]), latest, -1).tolist()
    # A load's issue is far shorter than a cell, and is what a producer's row is for. It takes a cell of a long wait.
    for index, segment in enumerate(segments):
        cell = min(cells - 1, int(segment.start_ns / step))
        waiting = owners[cell] < 0 or segments[owners[cell]].activity in STALLS
        if segment.activity == "load" and waiting and len(segments) < cells and index not in owners:
            owners[cell] = index
    line = Text()
    for owner, run in groupby(owners):
        length = len(list(run))
        line.append(" " * length if owner < 0 else _stretch(segments[owner], length))
    return line


def _merged(segments: Sequence[Segment], step: float) -> list[Segment]:
    """An MMA's issue and the wait that follows it are one stretch, and so are repeats too short to draw."""
    merged: list[Segment] = []
    for segment in segments:
        if merged and segment.kind == "wait" and merged[-1].activity == segment.activity == "mma":
            last = merged.pop()
            segment = replace(last, duration_ns=segment.start_ns + segment.duration_ns - last.start_ns)
        elif merged and merged[-1].name == segment.name and segment.duration_ns < _SHORTEST_NAMED * step:
            last = merged.pop() if segment.start_ns - merged[-1].start_ns - merged[-1].duration_ns < step else segment
            segment = replace(last, duration_ns=segment.start_ns + segment.duration_ns - last.start_ns)
        elif not merged and segment.kind == "wait" and segment.activity == "mma":
            segment = replace(segment, name="")  # its issue lies before the left edge
        merged.append(segment)
    return merged


def _stretch(segment: Segment, cells: int) -> Text:
    name, style = printable(segment.name), colour(segment.activity)
    if segment.activity in STALLS:
        name = f"·{name}" if cell_len(name) + 2 <= cells else ""
        return text(name + "·" * (cells - cell_len(name)), style)
    if cells < _SHORTEST_NAMED:
        return text(("|" if segment.activity == "load" else "=") * cells, f"reverse {style}")
    name = "[" + set_cell_size(name, cells - 1).rstrip() if name else ""
    return text(name + "=" * (cells - cell_len(name)), f"reverse {style}")


def sm_use(use: Sequence[float], duration_ns: float, width: int) -> Drawing:
    """Two rows of bars: the part of the SMs that hold a block."""
    cells = min(width - 9, len(use))
    spent = np.interp(np.linspace(0, len(use), cells + 1), np.arange(len(use) + 1), np.append(0, np.cumsum(use)))
    levels = np.ceil(np.diff(spent) * cells / len(use) * 16 - 0.05).astype(int)  # a single busy SM still shows
    rows = ["".join(_LEVELS[level] for level in np.clip(levels - floor, 0, 8)) for floor in (8, 0)]
    lines = [text(label) + text(row, "cyan") for label, row in zip(("SMs 100% ", "     50% "), rows, strict=True)]
    return Drawing([*lines, text(" " * 9) + _axis(duration(duration_ns), cells)])


def _axis(end: str, cells: int) -> Text:
    return text("0 " + "─" * (cells - len(end) - 3) + " " + end, "dim")
