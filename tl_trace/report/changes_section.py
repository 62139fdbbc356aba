"""A comparison for a terminal, for a pull request, and as JSON."""

import io
import json
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

from rich.console import Console

from tl_trace.data.formatting import counted, duration
from tl_trace.errors import OptionError
from tl_trace.regression.intervals import Interval, Measure
from tl_trace.regression.kernel_changes import EXIT_CODES, Comparison, KernelChange
from tl_trace.regression.kernel_matching import grid_text
from tl_trace.regression.range_changes import RangeChange
from tl_trace.report.document import Grid, Heading, Part, say
from tl_trace.report.to_markdown import markdown
from tl_trace.report.to_terminal import show

FORMATS = ("text", "markdown", "json")
JSON_FORMAT = 1
MAX_ROWS, MAX_KERNELS, MAX_STALLS = 12, 40, 3
_HEADERS = ("<range", "base", "new", "change", "of kernel", "<status")
_COLOURS = {"pass": "green", "regression": "red", "error": "red", "inconclusive": "yellow"}


def to_string(comparison: Comparison, format: str, verdicts: bool, all_ranges: bool) -> str:
    if format not in FORMATS:
        raise OptionError(f"format is {format!r}; use one of {', '.join(FORMATS)}")
    if format == "json":
        return _json(comparison)
    if format == "markdown":
        return markdown(outline(comparison, verdicts, all_ranges))
    text = io.StringIO()
    console = Console(file=text, width=120, color_system=None, force_jupyter=False)
    show(outline(comparison, verdicts, all_ranges), console)
    return text.getvalue()


def _json(comparison: Comparison) -> str:
    """A line for each kernel."""
    encode = json.JSONEncoder(default=_finite).encode
    head = encode({"format": JSON_FORMAT, **{name: v for name, v in vars(comparison).items() if name != "kernels"}})
    return f'{head[:-1]}, "kernels": [\n' + ",\n".join(map(encode, comparison.kernels)) + "\n]}\n"


def _finite(record: Any) -> dict[str, Any]:
    return {name: None if value == math.inf else value for name, value in vars(record).items()}


def outline(comparison: Comparison, verdicts: bool, all_ranges: bool) -> Iterator[Part]:
    """The verdict comes first: it is what a job summary or a failed test shows on top."""
    yield Heading(_verdict(comparison) if verdicts else "Kernel changes", 2)
    yield say(f"Measured on {comparison.card}. Intervals hold with {comparison.confidence * 100:g}% confidence.")
    yield say(settings_sentence(comparison.settings), "dim")
    yield from map(say, comparison.notes)
    yield from (say(f"ERROR: {error}", _COLOURS["error"]) for error in comparison.errors if verdicts)
    kernels = list(comparison.kernels)
    if verdicts and len(kernels) > MAX_KERNELS:
        kernels.sort(key=lambda kernel: list(EXIT_CODES).index(kernel.verdict))
    shown, titles = kernels if all_ranges else kernels[:MAX_KERNELS], Counter(map(_title, kernels))
    for kernel in shown:
        yield Heading(headline(kernel, titles[_title(kernel)] > 1), 3)
        yield from kernel_parts(kernel, verdicts, all_ranges)
    if rest := Counter(kernel.verdict if verdicts else kernel.status for kernel in kernels[len(shown) :]):
        yield say(f"{rest.total():,} more are not shown ({_tally(rest)}); --all shows them.", apart=True)


def settings_sentence(file: str | None) -> str:
    return f"Settings: {file}." if file else "Settings: the defaults, as no pyproject.toml has [tool.tl_trace]."


def kernel_parts(kernel: KernelChange, verdicts: bool, all_ranges: bool) -> Iterator[Part]:
    """All that follows its headline."""
    yield from (say(sentence, _COLOURS.get(verdict, "")) for sentence, verdict in _sentences(kernel, verdicts))
    rows, rest = _rows(kernel, all_ranges)
    if rows:
        yield Grid(_HEADERS, rows)
    if kernel.rounds:
        rest.append(f"Measured in turn, in {counted(kernel.rounds, 'round')}.")
    elif kernel.base_ns and kernel.new_ns:
        rest.append(f"Measured: {_evidence(kernel.base_ns)} against {_evidence(kernel.new_ns)}.")
    if rest or kernel.notes:
        yield say(" ".join([*rest, *kernel.notes]), "dim")


def _title(kernel: KernelChange) -> str:
    where = ", ".join(part for part in (kernel.file, "" if kernel.name == "main_kernel" else kernel.name) if part)
    return f"{kernel.title} ({where})" if where else kernel.title


def headline(kernel: KernelChange, has_namesakes: bool = False) -> str:
    """`gemm.main (gemm.py): 205 µs → 211 µs undisturbed, +3.0% ± 1.1%, slower`."""
    title = _title(kernel)
    if has_namesakes:
        grid = kernel.new_grid or kernel.base_grid
        label = kernel.new_label or kernel.base_label
        title = (title if label in ("", kernel.name) else label) + (f", grid {grid_text(grid)}" if grid else "")
    if not (kernel.base_ns and kernel.new_ns and kernel.change_ns):
        return f"{title}: {kernel.status}" + (f", {duration(kernel.new_ns.mean)}" if kernel.new_ns else "")
    times = f"{duration(kernel.base_ns.mean)} → {duration(kernel.new_ns.mean)} {kernel.basis}"
    unsure = "not like for like" if kernel.change_ns.bounded else "too few launches to tell"
    status = {"same": "no clear change", "unsure": unsure}.get(kernel.status, kernel.status)
    return f"{title}: {times}, {_share(kernel.change_ns, kernel.base_ns)}, {status}"


def _sentences(kernel: KernelChange, verdicts: bool) -> Iterator[tuple[str, str]]:
    if kernel.cause:
        where = f" ({kernel.cause.source})" if kernel.cause.source else ""
        change = _signed(kernel.cause.change_ns.value)
        yield f"Where: {kernel.cause.title}{where}, {kernel.cause.status}, {change}.", ""
    elif kernel.ranges and kernel.status in ("slower", "faster"):
        few = any(range_.status == "unsure" for range_ in kernel.ranges)
        yield (
            f"Where: {'too few launches have ranges to tell' if few else 'no range clearly accounts for the change'}.",
            "",
        )
    yield from ((f"{stall}.", "") for stall in kernel.stalls[:MAX_STALLS])
    for outcome in kernel.outcomes:
        if verdicts:
            yield f"{outcome.verdict.upper()} {outcome.subject}: {outcome.message}", outcome.verdict
        elif outcome.subject == "kernel" and kernel.status != "removed":
            yield f"Not compared: {outcome.message}.", outcome.verdict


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
        range_.status + (f", follows {range_.follows}" if range_.follows else ", harmless" * range_.harmless),
    )


def _signed(ns: float) -> str:
    return ("-" if ns <= -0.5 else "+") + duration(abs(ns))


def _share(change: Interval, time: Measure) -> str:
    return f"{change.value / time.mean:+z.1%}" + (f" ± {change.margin / time.mean:.1%}" if change.bounded else "")


def _verdict(comparison: Comparison) -> str:
    counts = Counter("added" if not k.outcomes else k.verdict for k in comparison.kernels)
    return f"Kernel check: {comparison.verdict} ({counted(len(comparison.kernels), 'kernel')}: {_tally(counts)})"


def _tally(counts: Counter[Any]) -> str:
    return ", ".join(f"{count:,} {word}" for word, count in counts.items())
