"""What the report shows on request: the source with its shares, one block, and one range by payload."""

from collections.abc import Iterator, Sequence

from rich.text import Text

from tl_trace.analysis.drill_down import OneBlock, OneRange
from tl_trace.analysis.sample_shares import SampledKernel
from tl_trace.analysis.trace_report import KernelReport
from tl_trace.data.formatting import counted, duration, percent, quoted
from tl_trace.report import text_charts
from tl_trace.report.document import Cell, Drawing, Grid, Heading, Part, say, text
from tl_trace.report.range_tables import reason

_MOST_SAMPLED_ROWS = 12


def source(kernel: KernelReport) -> Iterator[Part]:
    """Samples reach every line, also inside a range, so they are shown where there are some."""
    assert kernel.analysis and kernel.analysis.source is not None
    lines = kernel.analysis.source
    sampled = any(line.sampled for line in lines)
    basis = (
        "hardware samples, and what warps wait for"
        if sampled
        else f"self time in the {kernel.analysis.basis.twin} twin"
    )
    yield Heading("Source", 3, f"each line's share of each role's {basis}")
    roles = [text(role.name, "bold") for role in kernel.analysis.roles]
    widths = [max(6, role.cell_len) for role in roles]
    drawn = [Text(" ").join(text(" " * (w - role.cell_len)) + role for role, w in zip(roles, widths, strict=True))]
    indent = min((len(line.text) - len(line.text.lstrip()) for line in lines if line.text.strip()), default=0)
    reasons = [reason(max(filter(None, line.sampled), key=lambda each: each.samples, default=None)) for line in lines]
    for line, before, why in zip(lines, [None, *lines], reasons, strict=False):
        if before is None or before.file != line.file:
            drawn.append(text(line.file or "(unknown file)", "dim"))
        shares = tuple(each.share if each else None for each in line.sampled) if sampled else line.shares
        hot = max(share or 0 for share in shares) >= 0.1
        margin = " ".join(
            ("" if share is None else percent(share, 1)).rjust(w) for share, w in zip(shares, widths, strict=True)
        )
        margin += f" {why:{max(map(len, reasons))}}" if sampled else ""
        code = line.text[indent:].rstrip().expandtabs(4)
        drawn.append(text(margin, "bold red" if hot else "") + text(f" {line.line or '?':>4} ", "dim") + text(code))
    yield Drawing(drawn)
    if not any(line.text for line in lines):
        yield say("This trace carries no source text for the kernel.", "yellow")


def generated(samples: SampledKernel) -> Iterator[Part]:
    """For a kernel without a twin, whose samples cannot be put on its Python lines."""
    basis = f"from {samples.total.samples:,} hardware samples"
    lines = sorted(samples.generated, key=lambda line: -line.total.share)[:_MOST_SAMPLED_ROWS]
    if lines:
        yield Heading("By line of the generated code", 3, basis)
        rows = [[str(one.line), percent(one.total.share, 1), reason(one.total), one.text.strip()[:56]] for one in lines]
        yield Grid(["line", "share", "<waits for", "<code"], rows)
    yield Heading("By kind of instruction", 3, basis)
    rows = [[opcode, percent(one.share, 1), reason(one)] for opcode, one in samples.instructions[:_MOST_SAMPLED_ROWS]]
    yield Grid(["<instruction", "share", "<waits for"], rows)


def block_heading(one: OneBlock, on_gpu: bool) -> Heading:
    where = f"launch {one.launch}" + (f", SM {one.sm}" if on_gpu else "")
    when = f"{duration(one.duration_ns)} from {duration(one.start_ns)}"
    dropped = f", {counted(one.dropped, 'record')} dropped" if one.dropped else ""
    return Heading(f"Block {one.block} {one.coordinates}", 3, f"{where}, {when}{dropped}")


def one_range(one: OneRange, width: int) -> Iterator[Part]:
    yield Heading(f"{quoted(one.name)} in {one.role}", 3, counted(one.count, "span"))
    if one.histogram:
        most = max(part.count for part in one.histogram)
        yield Grid(
            ["from", "to", "count", ""],
            [
                [
                    duration(b.from_ns),
                    duration(b.to_ns),
                    f"{b.count:,}",
                    text_charts.bar(b.count / most, width, "cyan"),
                ]
                for b in one.histogram
            ],
        )
    if not one.payloads:
        yield say("It has no payloads. Give the marker one, such as payload=k, to see it by payload.", "dim")
        return
    longest = max(group.median_ns for group in one.payloads) or 1
    rows: list[Sequence[Cell]] = [
        [
            str(group.first) if group.first == group.last else f"{group.first} to {group.last}",
            f"{group.count:,}",
            duration(group.median_ns),
            duration(group.p99_ns),
            text_charts.bar(group.median_ns / longest, width, "cyan"),
        ]
        for group in one.payloads
    ]
    yield Heading("By payload", 3)
    yield Grid(["payload", "count", "median", "p99", ""][: 5 if one.histogram else 2], rows)
