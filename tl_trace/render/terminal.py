"""The report in a terminal."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tl_trace.analysis.summary import RoleTime, Sample
from tl_trace.analysis.wording import duration, percent, place, printable
from tl_trace.model import TraceData


def show(data: TraceData) -> None:
    sample, console = Sample(data), Console()
    for index, kernel in enumerate(data.kernels):
        console.print(Text(printable(f"{kernel.label} on {data.run.card} {kernel.untraced_reason}")))
        for name in kernel.roles:
            role = RoleTime(sample, index, name).tree()
            table = Table("range", "count", "share", "median", "p99", "source", title=Text(printable(name)))
            for depth, r in [*role.walk(), *((0, other) for other in role.others)]:
                cells = ["  " * depth + " ".join([r.name, *r.labels]), str(r.count), percent(r.share, 1)]
                cells += [duration(r.median_ns), duration(r.p99_ns), place(r.file, r.line)]
                table.add_row(*(Text(printable(cell)) for cell in cells))
            table.add_row("(no range)", "", percent(role.uncovered_share, 1))
            console.print(table)
