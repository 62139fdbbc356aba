"""How a twin is built. This travels in an attribute of its function, and so is part of TileLang's cache key."""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from tl_trace.data import record_format
from tl_trace.data.model import Detail, Mode
from tl_trace.data.typed_json import from_json
from tl_trace.passes.source.markers import marker_in
from tl_trace.passes.tir import ir
from tl_trace.passes.tir.spans import span_of

_ATTRIBUTE = "tl_trace.twin"
GENTLE_STEPS = COARSE, WAITS_ONLY, WHOLE_LOOPS = 1, 2, 3  # placement/granularity.py says what each gives up


@dataclass(frozen=True)
class TwinConfig:
    detail: Detail = "auto"
    mode: Mode = "timeline"
    gentle: int = 0  # one of the steps above, or 0 for all the ranges of that detail
    bare: bool = False  # without the user's markers
    sampled_detail: Detail = "auto"  # the ranges that hardware samples are put on; alike in all twins of a function
    shared_room: tuple[int, ...] = ()  # for a shared buffer: the dynamic shared memory that each kernel may take
    blocks_per_sm: tuple[int, ...] = ()  # an occupancy that each kernel is to be held to; 0 for none
    low_registers: bool = False  # store more often, to take fewer registers
    watch: bool = False  # keep positions for finding hangs
    fingerprint: str = ""

    def applied_to(self, func: Any) -> Any:
        """`func`, set to lower traced."""
        places = [
            (marker.file, marker.line) if (marker := marker_in(stmt)) else _place(stmt) for stmt in ir.walk(func.body)
        ]
        fingerprint = hashlib.sha256(json.dumps([_own_code(), places]).encode()).hexdigest()
        return func.with_attr(_ATTRIBUTE, json.dumps(asdict(replace(self, fingerprint=fingerprint))))


def config_of(func: Any) -> TwinConfig | None:
    if func.attrs is None or _ATTRIBUTE not in func.attrs:
        return None
    return from_json(TwinConfig, json.loads(str(func.attrs[_ATTRIBUTE])), _ATTRIBUTE)


def untraced(func: Any) -> Any:
    return func.without_attr(_ATTRIBUTE) if config_of(func) else func


def _place(stmt: ir.Stmt) -> tuple[str, int] | None:
    span = span_of(stmt)
    return None if span is None else (str(span.source_name.name), span.line)


@cache
def _own_code() -> str:
    """A digest of all that shapes a twin, so that no other release's twin is taken from the cache."""
    passes, data = Path(__file__).parent, Path(record_format.__file__).parent
    files = [file for folder in (passes, data) for kind in ("py", "h") for file in sorted(folder.rglob(f"*.{kind}"))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
