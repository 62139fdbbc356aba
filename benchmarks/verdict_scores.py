"""The tables of `python -m benchmarks.verdicts score`."""

import csv
import json
import re
from dataclasses import replace

import tl_trace
from benchmarks import planted_defects
from benchmarks.first_steps import FOLLOWED
from benchmarks.real_kernels.cases import CASES
from tl_trace.analysis.trace_report import Request, report_of
from tl_trace.data.model import Columns
from tl_trace.data.samples import SAMPLES

METRICS = {
    "tensor": "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed",
    "dram": "dram__throughput.avg.pct_of_peak_sustained_elapsed",
    "arithmetic": "sm__issue_active.avg.pct_of_peak_sustained_elapsed",
    "exponentials": "sm__inst_executed_pipe_xu.avg.pct_of_peak_sustained_elapsed",
    "time": "gpu__time_duration.sum",
}


def show(out):
    for title, pairs in planted_defects.SETS.items():
        defects = {name: pair.defect for name, pair in pairs.items()}
        _changes(out, f"Pairs: {title}", defects)
        _changes(out, "The same without their hardware samples", defects, samples=False)
    _changes(out, "First steps followed", {name: step.kind for name, step in FOLLOWED.items()})
    _examples(out)


def _verdict(path, samples=True):
    data = tl_trace.load(path).data
    data = data if samples else replace(data, samples=Columns(SAMPLES))
    return report_of(data, Request(top=1)).kernels[0].analysis.verdict


def _changes(out, title, kinds, samples=True):
    """A gain is held against the bound of the step that names the defect, wherever that stands."""
    print(f"\n{title}")
    rows = []
    for name, kind in kinds.items():
        if not (out / f"{name}.tltrace").exists():
            print(f"  {name:28} not recorded")
            continue
        measured = json.loads((out / f"{name}.json").read_text())
        steps, (slow, fast) = _verdict(out / f"{name}.tltrace", samples).steps, measured["us"]
        first, gain = steps[0].kind if steps else "-", 1 - fast / slow
        bound = next((step.gain for step in steps if step.kind == kind), steps[0].gain if steps else 0)
        rows.append((first == kind, gain <= bound + 0.03, gain >= bound / 2))
        times = f"{slow:7.1f} to {fast:7.1f} µs: {gain:4.0%} of at most {bound:4.0%}"
        outputs = "" if measured["difference"] is None else f"; outputs differ by {measured['difference']:.0e}"
        print(f"  {name:28} {kind:15} {first:15} {times}{outputs}")
    if rows:
        named, within, half = map(sum, zip(*rows, strict=True))
        print(f"  Of {len(rows)}: {named} named first, {within} within the bound, {half} at least half of it")


def _examples(out):
    counted = {}
    if (out / "counters.csv").exists():
        for row in csv.DictReader(line for line in (out / "counters.csv").open() if line.startswith('"')):
            if case := re.search(r"case (\w+) ", " ".join(row.values())):
                counted.setdefault(case[1], {unit: float(row[name].replace(",", "")) for unit, name in METRICS.items()})
    print("\nExamples: the limit, the nearest peak's share, and Nsight Compute's")
    verdicts = {name: _verdict(out / f"{name}.tltrace") for name in CASES if (out / f"{name}.tltrace").exists()}
    near = []
    for name, verdict in verdicts.items():
        ours, theirs = 100 * (verdict.peak_share or 0), counted.get(name, {}).get(verdict.unit)
        near += [theirs is not None and abs(ours - theirs) <= 5] * (name in counted)
        print(
            f"  {name:32} {verdict.limit:16} {verdict.unit or '-':13} {ours:5.1f} {'-' if theirs is None else theirs}"
        )
    undecided = sum(verdict.limit in ("undecided", "balanced", "mixed") for verdict in verdicts.values())
    print(f"  {undecided} of {len(verdicts)} have no decision; {sum(near)} of {len(near)} are within 5 points")
