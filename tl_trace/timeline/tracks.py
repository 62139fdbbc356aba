"""Lays a trace out as tracks of slices, for the timeline viewers' formats.

    NVIDIA H100                      one root per trace
      notes, launches, stream 7
      SM 0     [block 0    ][block 132  ]       one group per block that an SM holds at a time
        producer
        producer: copy A (in flight)            a row per range that does not nest, with subrows where it overlaps
        consumer
        consumer: instants

Viewers take a track for a stack, and silently change the durations of slices that cross. So none cross here.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tl_trace.data import dependencies, user_tables
from tl_trace.data.formatting import printable
from tl_trace.data.launch_times import is_sure
from tl_trace.data.model import MOMENTS, Array, Kernel, TraceData, path_of
from tl_trace.timeline.interval_packing import crossing, event_order, lexsort, subrows
from tl_trace.timeline.selection import CHUNK_SPANS, ExportSelection, grouped
from tl_trace.timeline.time_axis import extent

_NO_ROWS = np.empty(0, np.int64)
_TREE, _INSTANTS, _FIRST_SUBROW = range(3)
_PLACES = {"cuda": "SM", "hip": "CU", "cpu": "CPU"}


@dataclass(frozen=True)
class Track:
    id: int
    parent: int  # 0 for a trace's root
    name: str  # the subrows of one row share it
    order: int  # among its siblings
    is_group: bool = False


@dataclass(frozen=True)
class Slices:
    """A chunk of slices. They nest on each track, and begin no earlier than those of earlier chunks end there."""

    track: Array
    start: Array
    end: Array
    instant: Array
    name: pa.DictionaryArray
    category: pa.DictionaryArray
    args: dict[str, pa.Array]  # null where a slice has no such value; texts are dictionary arrays
    events: Array  # the order to write them in: i begins slice i, and ~i ends it
    arrows: tuple[Array, Array] = (_NO_ROWS, _NO_ROWS)  # the slices that they leave, and the instants they land on
    spans: int = 0  # for the progress bar

    def arrows_at(self, rows: Array) -> list[tuple[Array, Array]]:
        """For the arrows that leave `rows`, then those that land there: their places in `rows`, and their numbers."""
        position = np.full(len(self.track), -1, np.int32)
        position[rows] = np.arange(len(rows))
        return [(places[places >= 0], np.flatnonzero(places >= 0)) for places in (position[e] for e in self.arrows)]


@dataclass
class Tracks:
    """The tracks made so far, in all traces. A file declares the new ones before each chunk."""

    _ids: dict[Any, int] = field(default_factory=dict)
    _new: list[Track] = field(default_factory=list)

    def id(self, parent: int, name: str, order: int, subrow: Hashable = 0, is_group: bool = False) -> int:
        key = parent, name, order, subrow
        if key not in self._ids:
            self._ids[key] = len(self._ids) + 1
            self._new.append(Track(self._ids[key], parent, name, order, is_group))
        return self._ids[key]

    def take_new(self) -> list[Track]:
        new, self._new = self._new, []
        return new


def _texts(texts: Any, index: Array | None = None) -> pa.DictionaryArray:
    """`texts[index]`, with null for an empty text."""
    encoded = pa.array([text or None for text in texts], pa.string()).dictionary_encode()
    return encoded if index is None else encoded.take(index)


def _source(file: str, line: int) -> str:
    return printable(f"{file}:{line}" if line else file)


def _unless_zero(values: Array) -> pa.Array:
    return pa.array(values, mask=values == 0)


class TrackLayout:
    """One trace on its tracks, moved by `offset` nanoseconds."""

    def __init__(self, selection: ExportSelection, tracks: Tracks, title: str, order: int, offset: int) -> None:
        self._selection, self._data, self._tracks, self._offset = selection, selection.data, tracks, offset
        self._root = tracks.id(0, title, order, is_group=True)
        self._group = np.zeros(len(selection.outlined), np.int64)  # each block's track
        self._twins = user_tables.launches_table(self._data)["twin"].combine_chunks()

    def slices(self, notes: list[str]) -> Iterator[Slices]:
        yield self._notes(notes)
        yield self._launches()
        yield from self._host()
        yield from self._blocks()
        yield from self._spans()

    def _plain(self, track: Array, start: Array, end: Array, name: Any, category: Any, **args: Any) -> Slices:
        none = np.zeros(len(track), bool)
        category = _texts([category], np.zeros(len(track), np.int32)) if isinstance(category, str) else category
        events = event_order(track, start, end, none, none)
        return Slices(track, start + self._offset, end + self._offset, none, name, category, args, events)

    def _row(self, name: str, order: int, start: Array, end: Array) -> Array:
        """Tracks right under the root for these intervals."""
        subrow = subrows(np.zeros(len(start), np.int8), start, end)
        ids = [self._tracks.id(self._root, name, order, number) for number in range(subrow.max(initial=-1) + 1)]
        return np.array(ids, np.int64)[subrow]

    def _notes(self, notes: list[str]) -> Slices:
        first, last = extent(self._data)
        start, end = np.full(len(notes), first), np.full(len(notes), max(last, first + 1))
        return self._plain(self._row("notes", 0, start, end), start, end, _texts(notes), "note")

    def _launches(self) -> Slices:
        launches, kernels = self._data.launches.take(self._selection.launches), self._data.kernels
        start, end, kernel = launches["start_ns"], launches["start_ns"] + launches["duration_ns"], launches["kernel"]
        names = ("launch", "blocks", "traced_blocks", "dropped", "clock_ghz", "uncertainty_ns")
        twins = zip(kernel.tolist(), launches["twin"].tolist(), strict=True)
        return self._plain(
            self._row("launches", 2, start, end),
            start,
            end,
            _texts([k.label for k in kernels], kernel),
            "launch",
            source=_texts([_source(k.file, k.line) for k in kernels], kernel),
            notes=_texts([printable(" ".join(map(str, k.notes))) for k in kernels], kernel),
            twin=self._twins.take(self._selection.launches),
            twin_cost=pa.array([_cost_if_sure(kernels[k], t) for k, t in twins], pa.float64()),
            **{name: pa.array(launches[name]) for name in names},
        )

    def _host(self) -> Iterator[Slices]:
        host = self._data.host.take(self._selection.host)
        streams, stream = np.unique(host["stream"], return_inverse=True)
        for index, rows in grouped(stream).items():
            own = host.take(rows)
            start, end = own["start_ns"], own["start_ns"] + own["duration_ns"]
            track = self._row(f"stream {streams[index]}", 1, start, end)
            yield self._plain(track, start, end, _texts(own["name"]), _texts(own["kind"]))

    def _blocks(self) -> Iterator[Slices]:
        selection, blocks, data = self._selection, self._selection.blocks, self._data
        drawn = np.flatnonzero(selection.outlined)
        drawn = drawn[lexsort((blocks.end_ns[drawn], blocks.start_ns[drawn]))]
        sm = blocks.sm[drawn]
        slot = subrows(sm, blocks.start_ns[drawn], blocks.end_ns[drawn])
        places, place = _distinct(sm, slot)
        crowded, noun, ids = set(sm[slot > 0].tolist()), _PLACES.get(data.run.target, "SM"), []
        for order, (own_sm, own_slot) in enumerate(places, 3):
            name = f"{noun} {own_sm}" + (f", block slot {own_slot}" if own_sm in crowded else "")
            ids.append(self._tracks.id(self._root, name, order, is_group=True))
        self._group[drawn] = np.array(ids, np.int64)[place]
        for first in range(0, len(drawn), CHUNK_SPANS):
            own = drawn[first : first + CHUNK_SPANS]
            launch = blocks.launch[own]
            yield self._plain(
                self._group[own],
                blocks.start_ns[own],
                blocks.end_ns[own],
                _block_names(blocks.number[own], blocks.dropped[own], selection.has_spans[own]),
                "block",
                kernel=_texts([k.label for k in data.kernels], data.launches["kernel"][launch]),
                launch=pa.array(data.launches["launch"][launch]),
                twin=self._twins.take(launch),
                block=pa.array(blocks.number[own]),
                dropped=_unless_zero(blocks.dropped[own]),
            )

    def _spans(self) -> Iterator[Slices]:
        data, selection = self._data, self._selection
        source, wait = dependencies.links(data)
        block_of = selection.blocks.of_writer
        arrows = grouped(selection.chunk_of_block()[block_of][data.spans["writer"][wait]])
        rows_of_roles, sources = _Rows(data, self._tracks), _texts([_source(s.file, s.line) for s in data.sites])
        position = np.full(len(data.spans), -1, np.int32)
        for number, rows in selection.chunks():
            table = user_tables.spans_table(data, rows)
            column = {name: table[name].chunk(0) for name in table.column_names}
            site, writer = data.spans["site"][rows], data.spans["writer"][rows]
            start = column["start_ns"].to_numpy() + self._offset
            end = start + column["duration_ns"].to_numpy()
            group = self._group[block_of[writer]]
            track, instant, events = rows_of_roles.place(group, site, writer, start, end)

            position[rows] = np.arange(len(rows))
            own = arrows.get(number, _NO_ROWS)
            tail, head = position[source[own]], position[wait[own]]
            args = {name: column[name] for name in ("payload", "payload_float", "cycles", "block", "launch")}
            args |= {"source": sources.take(site), "cut": _unless_zero(data.spans["cut"][rows])}
            slices = Slices(track, start, end, instant, column["name"], column["kind"], args, events, spans=len(rows))
            # A load that starts in the nanosecond in which its wait ends would get an arrow that points backward.
            drawn = (tail >= 0) & (head >= 0) & (start[tail] < end[head] + instant[tail])
            yield _with_arrows(slices, tail[drawn], head[drawn])


def _with_arrows(slices: Slices, sources: Array, waits: Array) -> Slices:
    """Adds an instant at the end of each wait for its arrows to land on.

    Perfetto points every arrow from the slice that starts first, and a wait that blocks starts before its signal.
    """
    count, instants = len(slices.track), int(slices.instant.sum())
    waits, landing = np.unique(waits, return_inverse=True)
    added = np.arange(count, count + len(waits))
    names, kinds = slices.name.dictionary.to_pylist(), slices.category.dictionary.to_pylist()
    name = slices.name.indices.to_numpy()
    return replace(
        slices,
        track=np.r_[slices.track, slices.track[waits]],
        start=np.r_[slices.start, slices.end[waits]],
        end=np.r_[slices.end, slices.end[waits]],
        instant=np.r_[slices.instant, np.ones(len(waits), bool)],
        name=_texts(names + [f"end of {text}" for text in names], np.r_[name, name[waits] + len(names)]),
        category=_texts([*kinds, "arrow"], np.r_[slices.category.indices.to_numpy(), np.full(len(waits), len(kinds))]),
        args={key: _with_nulls(values, len(waits)) for key, values in slices.args.items()},
        events=np.r_[slices.events[:instants], added, slices.events[instants:]],
        arrows=(sources, added[landing]),
    )


def _with_nulls(values: pa.Array, count: int) -> pa.Array:
    if pa.types.is_dictionary(values.type):  # joining two of these would merge their dictionaries, which is slow
        return pa.DictionaryArray.from_arrays(_with_nulls(values.indices, count), values.dictionary, safe=False)
    return pa.concat_arrays([values, pa.nulls(count, values.type)])


def _block_names(number: Array, dropped: Array, has_spans: Array) -> pa.DictionaryArray:
    counts, count = np.unique(dropped, return_inverse=True)
    losses = [f" ({n:,} dropped)" if n else "" for n in counts.tolist()]
    remarks = pa.array([loss + rest for loss in losses for rest in (" (not sampled)", "")], pa.string())
    pieces = pa.array(number).cast(pa.string()), remarks.take(2 * count + has_spans)
    return pc.binary_join_element_wise("block ", *pieces, "").dictionary_encode()


class _Rows:
    """Which row of its block's group a span goes on."""

    def __init__(self, data: TraceData, tracks: Tracks) -> None:
        self._tracks, self._sites, self._warp = tracks, data.sites, data.writers["warp"]
        self._instant = np.array([s.kind in MOMENTS for s in data.sites], bool)
        self._nested = np.array([s.nested for s in data.sites], bool)
        self._depth = np.array([len(path_of(data.sites, site)) - 1 for site in range(len(data.sites))], np.int64)
        firsts: dict[tuple[int, str, str], int] = {}  # sites of one name share a row
        self._namesake = np.array([firsts.setdefault((s.kernel, s.role, s.name), i) for i, s in enumerate(data.sites)])
        kernel = data.launches["kernel"][data.writers["launch"]]
        kinds, _ = _distinct(kernel, data.writers["role"], self._warp)
        self._warps = Counter((kernel, data.kernels[kernel].roles[role]) for kernel, role, _ in kinds)
        self._track = cache(self._new_track)

    def place(self, group: Array, site: Array, writer: Array, start: Array, end: Array) -> tuple[Array, Array, Array]:
        """Each span's track, whether it is an instant, and the order of events."""
        instant, warp, namesake = self._instant[site] & (start == end), self._warp[writer], self._namesake[site]
        unnested = ~self._nested[site] & ~instant
        while True:
            row = np.where(instant, _INSTANTS, _TREE)
            _, own_row = _distinct(group[unnested], warp[unnested], namesake[unnested])
            row[unnested] = _FIRST_SUBROW + subrows(own_row, start[unnested], end[unnested])
            keys, key = _distinct(group, warp, namesake, row)
            track = np.array([self._track(*each) for each in keys], np.int64)[key]
            events = event_order(track, start, end, instant, self._depth[site])
            crossed = crossing(events, instant)
            if not crossed.any():
                return track, instant, events
            unnested |= crossed

    def _new_track(self, group: int, warp: int, index: int, row: int) -> int:
        site = self._sites[index]
        name = site.role + (f" (warp {warp})" if self._warps[site.kernel, site.role] > 1 else "")
        if row != _TREE:
            name += ": instants" if row == _INSTANTS else f": {site.name}"
        return self._tracks.id(group, name, 3 * warp + min(row, _FIRST_SUBROW), (site.role, row))


def _distinct(*columns: Array) -> tuple[list[tuple[int, ...]], Array]:
    """The distinct rows of these columns of small numbers, and each row's place among them."""
    shape = [int(column.max(initial=0)) + 1 for column in columns]
    hashed = pa.array(np.ravel_multi_index(columns, shape)).dictionary_encode()
    keys, places = np.unique(hashed.dictionary.to_numpy(), return_inverse=True)
    rows = zip(*(column.tolist() for column in np.unravel_index(keys, shape)), strict=True)
    return list(rows), places.take(hashed.indices.to_numpy())


def _cost_if_sure(kernel: Kernel, twin: int) -> float | None:
    own = kernel.twins[twin] if kernel.twins else None
    return own.cost if own and is_sure(own.cost, own.cost_error) else None
