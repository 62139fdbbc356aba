"""One kernel's part of the report: one screen of it, or every section."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tl_trace.analysis.block_timeline import Timeline
from tl_trace.analysis.trace_report import KernelReport
from tl_trace.analysis.waits import Wait
from tl_trace.analysis.waves import SLOW, GridUse
from tl_trace.data.formatting import counted, duration, percent, place, quoted
from tl_trace.data.launch_times import COSTLY
from tl_trace.data.machine_code import Resources
from tl_trace.data.model import Run
from tl_trace.data.notes.recording import LaunchesThinned
from tl_trace.data.notes.twins import MissingBarrier
from tl_trace.report import closeups, text_charts, verdict_section
from tl_trace.report.document import Cell, Grid, Heading, Part, say
from tl_trace.report.range_tables import SLIGHT, RangeTables
from tl_trace.report.to_terminal import height

SCREEN_LINES, SCREEN_WIDTH = 39, 100  # an empty line goes before each kernel
_FEWEST_ROWS, _MOST_WRITERS, _MOST_NOTES = 7, 4, 3
_EVENTS_NS = 6000  # the most that two CUDA events add to a launch
_WAITS_FOR = {"data": "its loads", "cp.async": "its loads", "store": "its stores"}
_WAITS_FOR |= {scope: f"the {scope}" for scope in ("block", "cluster", "grid")}


class KernelOutline:
    def __init__(self, kernel: KernelReport, run: Run, width: int) -> None:
        assert kernel.analysis
        self.kernel, self.analysis, self.run, self.width = kernel, kernel.analysis, run, width
        self.tables = RangeTables(kernel, run.mode == "stats", width)

    def parts(self, full: bool) -> Iterator[Part]:
        kernel, analysis = self.kernel, self.analysis
        where = place(kernel.file, kernel.line)
        opening = [Heading(kernel.label, subtitle=f"{where}  " * (where not in kernel.label) + self.time())]
        asked = analysis.source is not None or analysis.block is not None or analysis.ranges is not None
        if not full and not asked:
            yield from self._screen([*opening, *verdict_section.verdict(kernel)])
            return
        yield from opening
        yield from verdict_section.verdict(kernel, full)
        yield say(self.launch(), apart=True)
        yield say(self.tracing(), "dim")
        yield from (say(note, "yellow") for note in self.notes())
        if analysis.source is not None:
            yield from closeups.source(kernel)
        if analysis.block is not None:
            yield closeups.block_heading(analysis.block, on_gpu=analysis.gpu is not None)
            yield from self.tables.trees(analysis.block.roles)
            yield from self._timeline(analysis.block.timeline)
        for one in analysis.ranges or ():
            yield from closeups.one_range(one, 4 * min(self.tables.bar_width, 12))
        yield from self._sections() if full else ()

    def _screen(self, opening: list[Part]) -> list[Part]:
        """The table of ranges takes the lines that are left. Where those are too few, the least telling parts go."""
        # The table's heading says what it rests on.
        thinned = {note.text for note in self.kernel.note_records if note.kind == LaunchesThinned.kind}
        races = {note.text for note in self.kernel.note_records if note.kind == MissingBarrier.kind}
        notes = sorted((note for note in self.notes() if note not in thinned), key=lambda note: note not in races)
        drawn = list(self._timeline(self.analysis.timeline, _MOST_WRITERS))
        facts = [say(f"{self.launch()}; {self.tracing(full=False)}", "dim")]
        table = [Heading("Where the time goes", 3, self.basis()), *self.tables.counted_over(self.analysis.roles)]
        for shown, timeline in [(_MOST_NOTES, drawn), (2, drawn), (2, []), (1, []), (0, [])]:
            warnings = [say(note, "yellow") for note in notes[:shown]]
            warnings += [say(f"--full has {counted(len(notes) - shown, 'more note')}.", "yellow")] * (
                len(notes) > shown
            )
            before = [*opening, *facts, *warnings, table[0]]
            rows = SCREEN_LINES - 1 - height([*before, *table[1:], *timeline], max(self.width, SCREEN_WIDTH))
            if rows >= _FEWEST_ROWS:
                break
        return [*before, self.tables.main_ranges(max(rows, 3)), *table[1:], *timeline]

    def _sections(self) -> Iterator[Part]:
        analysis, samples = self.analysis, self.kernel.samples
        yield Heading("Where the time goes", 3, f"{self.basis('twin')}; self time is per block")
        yield from self.tables.trees(analysis.roles, samples)
        if analysis.markers:
            yield Heading("Your markers alone", 3, "from the light twin")
            yield from self.tables.trees(analysis.markers)
        if samples and samples.roles:
            yield Heading("Where warps stall", 3, self.basis("samples"))
            yield self.tables.sampled_ranges(samples)
        yield from self.waits(analysis.waits)
        yield from self._timeline(analysis.timeline)
        yield from self.gpu(analysis.gpu) if analysis.gpu else ()

    def time(self) -> str:
        kernel, basis = self.kernel, self.analysis.basis
        time = "at most " * kernel.upper_bound + duration(kernel.median_ns)
        time += " for the traced blocks" * (kernel.estimated and basis.traced_blocks < basis.blocks)
        return time + f" (median of {kernel.launch_count:,})" * (kernel.launch_count > 1 and not kernel.estimated)

    def launch(self) -> str:
        kernel, analysis, gpu = self.kernel, self.analysis, self.analysis.gpu
        x, y, z = analysis.grid
        grid = "×".join(map(str, (x, y, z)[: 3 if z > 1 else 2 if y > 1 else 1]))
        facts = ["CPU target" if gpu is None else self.run.card.removeprefix("NVIDIA ")]
        facts += [f"grid {grid}" + (f" and {counted(analysis.grids - 1, 'other')}" if analysis.grids > 1 else "")]
        facts += [counted(kernel.threads, "thread")] if kernel.threads and gpu else []
        facts += (
            [f"{counted(gpu.blocks_per_sm, 'block')}/SM"] if gpu and gpu.blocks_per_sm and not analysis.compiler else []
        )
        return ", ".join(filter(None, facts))

    def basis(self, instrument: str = "") -> str:
        """What a table of shares rests on. The default is the verdict's instrument."""
        kernel, basis = self.kernel, self.analysis.basis
        if (instrument or self.analysis.verdict.instrument) == "samples" and kernel.samples:
            return f"from {kernel.samples.total.samples:,} hardware samples"
        blocks = f" and {basis.traced_blocks:,} of {counted(basis.blocks, 'block')}" * (
            basis.traced_blocks < basis.blocks
        )
        return f"{basis.twin} twin, based on {basis.launches:,} of {counted(kernel.launch_count, 'launch')}{blocks}"

    def tracing(self, full: bool = True) -> str:
        kernel, facts = self.kernel, list[str]()
        facts += [f"detail {kernel.detail}"] * full + ["stats mode"] * (self.run.mode == "stats")
        shown = self.analysis.basis.twin, self.analysis.verdict.twin, kernel.twins and kernel.twins[0].name
        for twin in (each for each in kernel.twins if full or each.name in shown):
            if twin.launches and twin.cost:
                facts += [f"{twin.name} twin {twin.cost_text()}"]
            elif twin.launches and twin.cost is None and kernel.slowdown is None and self.analysis.gpu:
                facts += [f"{twin.name} twin's cost not measured (too few launches)"]
        if kernel.slowdown is not None and not any(twin.cost for twin in kernel.twins):
            facts += [
                f"slowdown {kernel.slowdown:+z.1%}"
                + " for its whole function" * (kernel.untraced_median_ns is None or not self.analysis.gpu)
            ]
        facts += ["L2 flushed"] * self.run.flushed_l2
        facts += _resources(kernel.traced, kernel.untraced) if kernel.traced and full else []
        return "; ".join([*facts, f"{counted(kernel.dropped, 'record')} dropped"]) + "."

    def notes(self) -> list[str]:
        basis, notes = self.analysis.basis, []
        if not basis.whole:
            notes += [
                "No launch was recorded whole: shares and counts are of the recorded part, and totals are withheld."
            ]
        elif basis.left_out:
            notes += [f"The ranges' figures leave out {counted(basis.left_out, 'launch')} with missing records."]
        if (twin := self.analysis.verdict.twin) not in ("", basis.twin):
            notes += [f"The verdict's shares are the {twin} twin's, as the {basis.twin} twin has too few ranges."]
        own, traced = self.kernel.untraced_median_ns, self.kernel.median_ns
        if (
            own
            and traced
            and self.analysis.gpu
            and self.kernel.twins[0].name == "light"
            and not 0.95 * own - _EVENTS_NS <= traced <= 1.05 * own
        ):
            notes += [
                f"Between CUDA events your own build takes {duration(own)}: ptxas compiled its twins differently."
            ]
        for one in self.analysis.disagreements[:1]:
            both = f"{percent(one.traced)} by the twin's clock, and {percent(one.sampled)} by hardware samples"
            more = f"; and on {counted(n, 'more range')}" if (n := len(self.analysis.disagreements) - 1) else ""
            role = f" ({one.site.role})" * (len(self.analysis.roles) > 1)
            notes += [f"The instruments differ on {quoted(one.site.name)}{role}: {both}{more}."]
        return [*notes, *self.kernel.notes]

    def _timeline(self, drawn: Timeline | None, most: int | None = None) -> Iterator[Part]:
        if drawn is not None:
            stretch = (
                f"{counted(drawn.iterations, 'iteration')} from {duration(drawn.start_ns)}"
                if drawn.iterations
                else "whole"
            )
            use = next(twin for twin in self.kernel.twins if twin.name == drawn.twin)
            twin = f", {drawn.twin} twin ({use.cost_text(0)})" if use.cost and use.cost >= COSTLY else ""
            yield Heading(
                "Timeline", 3, f"block {drawn.block} of launch {drawn.launch}{twin}, {stretch}; dots are waits"
            )
            rows = sorted(drawn.rows, key=lambda row: row.role != self.analysis.verdict.role)
            yield text_charts.timeline(replace(drawn, rows=tuple(rows[:most])), self.width)

    def waits(self, waits: Sequence[Wait]) -> Iterator[Part]:
        slight = [wait for wait in waits if wait.count and wait.share < SLIGHT]
        slight = slight if len(slight) > 1 else []
        rows: list[Sequence[Cell]] = [
            [
                wait.role,
                wait.name,
                ", ".join(role for role in wait.waits_for if role != wait.role or wait.op not in _WAITS_FOR)
                or _WAITS_FOR.get(wait.op, "unknown"),
                "harmless" if wait.harmless else "≥" * (wait.unblocked is None) + percent(wait.lost_share, 1),
                percent(None if wait.unblocked is None else wait.unblocked / wait.count),
                self.tables.place(wait.file, wait.line),
            ]
            for wait in waits
            if wait.count and wait not in slight
        ]
        if rows:
            more = f"{len(slight)} more waits take under {percent(SLIGHT, 1)} each" if slight else ""
            yield Heading("Who waits for whom", 3, more)
            yield Grid(["<role", "<wait", "<waits for", "lost", "unblocked", "<line"], rows)

    def gpu(self, gpu: GridUse) -> Iterator[Part]:
        yield Heading("The whole GPU", 3, f"launch {gpu.launch}")
        facts = [counted(gpu.blocks, "block") + (f" on {gpu.sm_count} SMs" if gpu.sm_count else "")]
        facts += [] if gpu.waves is None else [f"{gpu.waves:,.2f} waves"]
        if gpu.sm_use is None:
            yield say(", ".join(facts) + f". SM use needs every block; {gpu.traced_blocks:,} were traced.")
        else:
            yield say(", ".join([*facts, f"SM use {percent(gpu.sm_use_mean)}", f"tail {duration(gpu.tail_ns)}"]))
            yield text_charts.sm_use(gpu.sm_use, gpu.duration_ns, self.width)
        rows = [
            [
                f"{slow.block} {slow.coordinates}",
                str(slow.sm),
                duration(slow.duration_ns),
                f"{slow.ratio:.2f}×",
                "" if slow.range is None else f"+{duration(slow.extra_ns)} in {quoted(slow.range)}",
            ]
            for slow in gpu.slowest
        ]
        usual = f"The median block takes {duration(gpu.block_median_ns)}"
        if gpu.slowest and gpu.slowest[0].ratio >= SLOW:
            yield Grid(["<slowest blocks", "SM", "time", "of median", "<against a typical block"], rows)
        elif gpu.slowest:
            yield say(f"{usual}, and the slowest (block {gpu.slowest[0].block}) {duration(gpu.block_max_ns)}.")


def _resources(traced: Resources, untraced: Resources | None) -> list[str]:
    def figure(name: str, words: str) -> str:
        now, before = getattr(traced, name), getattr(untraced or traced, name)
        return f"{now:,} {words}" + (f" ({before:,} untraced)" if now != before else "")

    facts = [figure("registers", "registers"), figure("spill_bytes", "B spilled")]
    changed = untraced is not None and traced.blocks_per_sm != untraced.blocks_per_sm
    return facts + [figure("blocks_per_sm", "blocks/SM")] * changed
