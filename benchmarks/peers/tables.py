"""The measurements as tables, and as files."""

import dataclasses
import json
import statistics
from pathlib import Path

from rich.console import Console
from rich.table import Column, Table

from benchmarks.peers.cases import ITSELF, UNTRACED, Measurement
from benchmarks.timing import slowdown
from benchmarks.turns import Failure

OURS = "tl_trace"
Results = dict[str, dict[str, Measurement | Failure]]  # by profiler, then by case


def publish(results: Results, cases: list[str], card: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    everything = {"card": card, "results": results}
    (folder / "peers.json").write_text(json.dumps(everything, default=dataclasses.asdict))
    console = Console(width=150, record=True, markup=False, highlight=False, emoji=False)
    measured: dict[str, dict[str, Measurement]] = {profiler: {} for profiler in results}
    for profiler, by_case in results.items():
        for case, result in by_case.items():
            for remark in [f"FAILED: {result.reason}"] if isinstance(result, Failure) else result.remarks:
                console.print(f"{profiler}, {case}: {remark}", soft_wrap=True)
            if isinstance(result, Measurement):
                measured[profiler][case] = result
    console.print(_records(measured, cases))
    console.print(_slowdowns(measured, cases, card))
    for profiler, by_case in measured.items():
        for case, result in by_case.items():
            if result.records_a_second:
                console.print(f"{profiler} decodes {result.records_a_second / 1e6:.2f} M records a second ({case})")
    console.save_text(str(folder / "peers.txt"))


def _table(title: str, cases: list[str]) -> Table:
    columns = [Column(case.replace(" ", "\n"), justify="right", no_wrap=True) for case in cases]
    return Table("", *columns, title=title, title_justify="left", box=None, padding=(0, 0, 0, 1))


def _records(measured: dict[str, dict[str, Measurement]], cases: list[str]) -> Table:
    table = _table("Records of one launch", cases)
    for profiler, by_case in measured.items():
        for way in dict.fromkeys(way for result in by_case.values() for way in result.records):
            counts = {case: f"{result.records[way]:,}" for case, result in by_case.items() if way in result.records}
            table.add_row(f"{profiler}: {way}", *(counts.get(case, "") for case in cases))
    return table


def _slowdowns(measured: dict[str, dict[str, Measurement]], cases: list[str], card: str) -> Table:
    table = _table(f"Slowdown with every block traced, on {card}", cases)
    best: dict[str, float] = {}

    def add_row(label: str, figures: dict[str, float], form: str) -> None:
        table.add_row(label, *(format(figures[case], form) if case in figures else "" for case in cases))

    for profiler, by_case in measured.items():
        times = {case: result.times for case, result in by_case.items()}
        add_row(f"{profiler}: untraced, µs", {case: statistics.median(t[UNTRACED]) for case, t in times.items()}, ".1f")
        for way in dict.fromkeys(way for each in times.values() for way in each if way != UNTRACED):
            costs = {case: slowdown(each[way], each[UNTRACED]) for case, each in times.items() if way in each}
            add_row("  against itself (noise)" if way == ITSELF else f"  {way}", costs, "+.2%")
            if profiler != OURS and way != ITSELF:
                best |= {case: min(cost, best.get(case, cost)) for case, cost in costs.items()}
    add_row("best peer", best, "+.2%")
    return table
