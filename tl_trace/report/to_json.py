"""The report as JSON. docs/report-json.md gives the schema."""

import json
from collections.abc import Sequence
from typing import Any

from tl_trace.analysis.ranks import slowest_of
from tl_trace.analysis.sample_shares import SampledRole
from tl_trace.analysis.trace_report import KernelReport, TraceReport
from tl_trace.data.notes.note import Note
from tl_trace.data.typed_json import to_json

SCHEMA = 2
_LONGEST_TEXT = 240  # characters of a name or a sentence in the brief form


def report_json(traces: Sequence[TraceReport], brief: bool = False) -> str:
    page = {"schema": SCHEMA, "traces": list(map(_brief, traces)) if brief else traces, "slowest": slowest_of(traces)}
    return json.dumps(page, default=_plain) + "\n"


def _plain(value: Any) -> Any:
    if isinstance(value, SampledRole):
        return {name: own for name, own in to_json(value).items() if name != "in_twins"}  # `ranges` says as much
    return str(value) if isinstance(value, Note) else to_json(value)


def _brief(trace: TraceReport) -> dict[str, Any]:
    return {
        "path": trace.path,
        "card": trace.run.card,
        "stopped": trace.run.stopped,
        "notes": trace.run.notes,
        "candidates": trace.candidates,
        "kernels": list(map(_brief_kernel, trace.kernels)),
    }


def _brief_kernel(kernel: KernelReport) -> dict[str, Any]:
    found = _picked(
        kernel, "label file line launch_count median_ns total_ns share upper_bound total_upper_bound dropped"
    )
    if kernel.analysis is None:
        return found | _picked(kernel, "untraced_reason")
    verdict = kernel.analysis.verdict
    steps = [_picked(step, "kind action line gain" + " file" * (step.file != kernel.file)) for step in verdict.steps]
    return found | _picked(verdict, "limit unit peak_share") | {"verdict": _short(verdict.sentences[0]), "steps": steps}


def _picked(source: object, names: str) -> dict[str, Any]:
    return {name: _short(getattr(source, name)) for name in names.split()}


def _short(value: Any) -> Any:
    if isinstance(value, float):
        return round(value, 3)
    return value[: _LONGEST_TEXT - 3] + "..." if isinstance(value, str) and len(value) > _LONGEST_TEXT else value
