"""Reads the tags that `codegen/line_table.py` leaves in the light twin's source, for any build of its kernel."""

import re
from functools import lru_cache

from tl_trace.data.record_format import Layout
from tl_trace.passes.source_diff import own_lines

_TAG = re.compile(r" *__tlt_at\((\d+)\);")
_own_lines = lru_cache(maxsize=4)(own_lines)


def same_lines(source: str, other: str) -> dict[int, int]:
    """For each line of one build that is not recording, its number in another. Empty if they are not the same code."""
    ours, theirs = _own_lines(source), _own_lines(other)
    if [text for _, text in ours] != [text for _, text in theirs] or has_line_directives(source):
        return {}
    return {own: their for (own, _), (their, _) in zip(ours, theirs, strict=True)}


def has_line_directives(source: str) -> bool:
    """With `tl.emit_line_directives`, machine code names other lines than those of the generated source."""
    return "\n#line " in source


def places_of(source: str, light_source: str, layout: Layout) -> dict[int, int]:
    """For the lines of a build's source that are this kernel's own code: their indices into `layout.places`."""
    tagged = _tagged(light_source, layout.name) if layout.places else {}
    return {own: tagged[light] for own, light in same_lines(source, light_source).items() if light in tagged}


def _tagged(source: str, symbol: str) -> dict[int, int]:
    start = re.search(rf"^.*\b__global__\b.*\b{re.escape(symbol)}\(.*\{{$", source, re.MULTILINE)
    if start is None:
        return {}
    places, place, opened = {}, 0, dict[int, int]()
    for number, line in enumerate(source[start.start() :].split("\n"), source.count("\n", 0, start.start()) + 1):
        indent = len(line) - len(line.lstrip())
        if tag := _TAG.fullmatch(line):
            place = int(tag[1])
        # A closing brace gets the instructions of its loop or branch, not those of the last statement in it.
        places[number] = opened.get(indent, place) if line.lstrip().startswith("}") else place
        if line.endswith("{"):
            opened[indent] = places[number]
        if line == "}":
            break
    return places
