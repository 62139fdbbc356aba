"""A comparison for a terminal, for a pull request, and as JSON."""

import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict

from rich.console import Console
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from tl_trace.analysis.changes import RangeChange
from tl_trace.analysis.comparison import Comparison, KernelChange
from tl_trace.analysis.estimates import Interval, Measure
from tl_trace.analysis.wording import counted, duration, printable
from tl_trace.errors import OptionError

FORMATS = ("text", "markdown", "json")
JSON_FORMAT = 1
MAX_ROWS = 12
_HEADER = ("range", "base", "new", "change", "of kernel", "")
_COLOURS = {"pass": "green", "regression": "red", "error": "red", "inconclusive": "yellow"}


def to_string(comparison: Comparison, format: str, verdicts: bool, all_ranges: bool) -> str:
    if format not in FORMATS:
        raise OptionError(f"format is {format!r}; use one of {', '.join(FORMATS)}")
    if format == "json":
        return json.dumps({"format": JSON_FORMAT, **asdict(comparison)}, indent=2) + "\n"
    if format == "markdown":
        return "\n\n".join(_markdown(comparison, verdicts, all_ranges)) + "\n"
    text = io.StringIO()
    show(comparison, verdicts, all_ranges, Console(file=text, width=120, color_system=None, force_jupyter=False))
    return text.getvalue()


def show(comparison: Comparison, verdicts: bool, all_ranges: bool, console: Console | None = None) -> None:
    console = console or Console()

    def say(text: str, style: str = "", indent: int = 0) -> None:
        console.print(Text(" " * indent + printable(text), style), soft_wrap=True)

    for kernel in comparison.kernels:
        say(headline(kernel), "bold")
        for sentence, verdict in _sentences(kernel, verdicts):
            say(sentence, _COLOURS.get(verdict, ""), 2)
        rows, rest = _rows(kernel, all_ranges)
        if rows:
            figures = [Column(name, justify="right", no_wrap=True) for name in _HEADER[1:-1]]
            table = Table(Column(_HEADER[0], overflow="fold"), *figures, Column(overflow="fold"), box=None)
            for row in rows:
                table.add_row(*(Text(printable(cell)) for cell in row))
            console.print(Padding.indent(table, 1))
        for note in (*rest, *kernel.notes):
            say(note, "dim", 2)
        console.print()
    for sentence in _closing(comparison, verdicts):
        say(sentence)
    if verdicts:
        say(_verdict(comparison), f"bold {_COLOURS[comparison.verdict]}")


def _markdown(comparison: Comparison, verdicts: bool, all_ranges: bool) -> Iterator[str]:
    yield f"### {escaped(_verdict(comparison)) if verdicts else 'Kernel changes'}"
    for kernel in comparison.kernels:
        yield f"**{escaped(headline(kernel))}**"
        rows, rest = _rows(kernel, all_ranges)
        if sentences := [*(sentence for sentence, _ in _sentences(kernel, verdicts)), *kernel.notes, *rest]:
            yield "\n".join(f"- {escaped(sentence)}" for sentence in sentences)
        if rows:
            lines = [_HEADER, ("---", *["--:"] * 4, "---"), *(map(escaped, row) for row in rows)]
            yield "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
    yield from map(escaped, _closing(comparison, verdicts))


def escaped(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|~&$#!@]", r"\\\g<0>", printable(text))


def headline(kernel: KernelChange) -> str:
    """`gemm.main (gemm.py): 205 µs → 211 µs untraced, +3.0% ± 1.1%, slower`."""
    where = ", ".join(part for part in (kernel.file, "" if kernel.name == "main_kernel" else kernel.name) if part)
    title = f"{kernel.title} ({where})" if where else kernel.title
    if not (kernel.base_ns and kernel.new_ns and kernel.change_ns):
        return f"{title}: {kernel.status}" + (f", {duration(kernel.new_ns.mean)}" if kernel.new_ns else "")
    times = f"{duration(kernel.base_ns.mean)} → {duration(kernel.new_ns.mean)} {kernel.basis}"
    status = "no clear change" if kernel.status == "same" else kernel.status
    return f"{title}: {times}, {_share(kernel.change_ns, kernel.base_ns)}, {status}"


def _sentences(kernel: KernelChange, verdicts: bool) -> Iterator[tuple[str, str]]:
    if kernel.cause:
        where = f" ({kernel.cause.source})" if kernel.cause.source else ""
        change = _signed(kernel.cause.change_ns.value)
        yield f"Where: {kernel.cause.title}{where}, {kernel.cause.status}, {change}.", ""
    elif kernel.ranges and kernel.status != "same":
        yield "Where: no range accounts for the change.", ""
    for outcome in kernel.outcomes:
        if verdicts:
            yield f"{outcome.verdict.upper()} {outcome.subject}: {outcome.message}", outcome.verdict
        elif outcome.subject == "kernel" and kernel.status != "removed":
            yield f"Not compared: {outcome.message}.", outcome.verdict
    if kernel.base_ns and kernel.new_ns:
        yield f"Measured: {_evidence(kernel.base_ns)} against {_evidence(kernel.new_ns)}.", ""


def _evidence(time: Measure) -> str:
    return f"{counted(time.launches, 'launch')} in {counted(time.runs, 'run')}"


def _rows(kernel: KernelChange, all_ranges: bool) -> tuple[list[tuple[str, ...]], list[str]]:
    """The table's rows, and a sentence on the ranges that it leaves out. Added and removed ones are always listed."""
    changed = [range_ for range_ in kernel.ranges if range_.status != "same"]
    kept = {*changed[:MAX_ROWS], *(range_ for range_ in changed if range_.status in ("added", "removed"))}
    shown = [range_ for range_ in kernel.ranges if all_ranges or range_ in kept]
    rest = []
    if len(shown) < len(changed):
        rest.append(f"{counted(len(changed) - len(shown), 'smaller change')} not shown.")
    if not all_ranges and len(changed) < len(kernel.ranges):
        rest.append(f"No clear change in {counted(len(kernel.ranges) - len(changed), 'range')}.")
    return [_row(range_, kernel.base_ns) for range_ in shown if kernel.base_ns], rest


def _row(range_: RangeChange, time: Measure) -> tuple[str, ...]:
    return (
        range_.title,
        "-" if range_.status == "added" else duration(range_.base_ns),
        "-" if range_.status == "removed" else duration(range_.new_ns),
        _signed(range_.change_ns.value),
        _share(range_.change_ns, time),
        range_.status + (f", follows {range_.follows}" if range_.follows else ""),
    )


def _signed(ns: float) -> str:
    return ("-" if ns <= -0.5 else "+") + duration(abs(ns))


def _share(change: Interval, time: Measure) -> str:
    return f"{change.value / time.mean:+z.1%} ± {change.margin / time.mean:.1%}"


def _closing(comparison: Comparison, verdicts: bool) -> Iterator[str]:
    yield from comparison.notes
    yield f"Measured on {comparison.card}. Intervals hold with {comparison.confidence * 100:g}% confidence."
    yield from (f"ERROR: {error}" for error in comparison.errors if verdicts)


def _verdict(comparison: Comparison) -> str:
    counts = Counter("added" if not k.outcomes else k.verdict for k in comparison.kernels)
    kernels = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
    return f"Kernel check: {comparison.verdict} ({counted(len(comparison.kernels), 'kernel')}: {kernels})"
