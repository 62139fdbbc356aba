"""Perfetto's native format.

The `perfetto` package builds the packets that declare tracks and names. Its messages take microseconds each, so
events are encoded a column at a time instead, with the field numbers that the package's schema gives.
"""

from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import (
    DebugAnnotation,
    Trace,
    TracePacket,
    TrackDescriptor,
    TrackEvent,
)

from tl_trace.analysis.tracks import Slices, Track
from tl_trace.model import Array
from tl_trace.render.bulk import contents, gather, join, optional, pick, windows

_VARINT, _FIXED64, _NESTED = 0, 1, 2  # protobuf's wire types
_SEQUENCE = 1


def write(batches: Iterable[tuple[list[Track], Slices]], file: BinaryIO) -> None:
    arrows = 0
    for tracks, slices in batches:
        declared = Trace()
        for track in tracks:
            _declare(declared.packet.add(trusted_packet_sequence_id=_SEQUENCE).track_descriptor, track)
        file.write(declared.SerializeToString())
        for events in windows(slices.events):
            header, flags = Trace(), TracePacket.SEQ_INCREMENTAL_STATE_CLEARED  # each window numbers its texts afresh
            interned = header.packet.add(trusted_packet_sequence_id=_SEQUENCE, sequence_flags=flags).interned_data
            packets = _packets(slices, events, interned, arrows + 1)
            file.write(header.SerializeToString())
            file.write(contents(packets))
        arrows += len(slices.arrows[0])


def _declare(descriptor: Any, track: Track) -> None:
    descriptor.uuid, descriptor.name, descriptor.sibling_order_rank = track.id, track.name, track.order
    if track.parent:
        descriptor.parent_uuid = track.parent
    if track.is_group:
        descriptor.child_ordering = TrackDescriptor.EXPLICIT


def _packets(slices: Slices, events: Array, interned: Any, first_arrow: int) -> pa.Array:
    opens = events >= 0
    opened, closed = events[opens], ~events[~opens]
    closing = TrackEvent(type=TrackEvent.TYPE_SLICE_END).SerializeToString()
    ends = _varints(slices.track[closed], closing + _tag(TrackEvent, "track_uuid", _VARINT))
    order = np.where(opens, np.cumsum(opens), len(opened) + np.cumsum(~opens)) - 1
    bodies = pa.concat_arrays([_begins(slices, opened, interned, first_arrow), ends]).take(order)
    time = _number(TracePacket, "timestamp", np.r_[slices.start[opened], slices.end[closed]][order])
    flags = TracePacket.SEQ_NEEDS_INCREMENTAL_STATE
    shared = TracePacket(trusted_packet_sequence_id=_SEQUENCE, sequence_flags=flags).SerializeToString()
    return join(*_nested(Trace, "packet", time, *_nested(TracePacket, "track_event", bodies, prefix=shared)))


def _begins(slices: Slices, rows: Array, interned: Any, first_arrow: int) -> pa.Array:
    kind = np.where(slices.instant[rows], TrackEvent.TYPE_INSTANT, TrackEvent.TYPE_SLICE_BEGIN)
    args = {name: values.take(rows) for name, values in slices.args.items()}
    arrows = zip(("flow_ids", "terminating_flow_ids"), slices.arrows_at(rows), strict=True)
    return join(
        _number(TrackEvent, "type", kind),
        _number(TrackEvent, "track_uuid", slices.track[rows]),
        _text(TrackEvent, "name_iid", slices.name.take(rows), interned.event_names),
        _text(TrackEvent, "category_iids", slices.category.take(rows), interned.event_categories),
        *(_annotation(name, values, interned) for name, values in args.items() if values.null_count < len(rows)),
        *(gather(_fixed(TrackEvent, field, first_arrow + ids), own, len(rows)) for field, (own, ids) in arrows),
    )


def _annotation(name: str, values: pa.Array, interned: Any) -> pa.Array:
    """A debug annotation for each row that has a value."""
    key = interned.debug_annotation_names.add(iid=len(interned.debug_annotation_names) + 1, name=name).iid
    if pa.types.is_floating(values.type):
        value = _fixed(DebugAnnotation, "double_value", values.cast(pa.float64()).fill_null(0).to_numpy())
        rows = pc.if_else(values.is_valid(), value, None)
        distinct, index = rows, pa.array(np.arange(len(rows)))
    else:  # most columns have few distinct values, so only those are encoded
        values = values.dictionary_encode()
        distinct, index = values.dictionary, values.indices
        if pa.types.is_string(distinct.type):
            table = interned.debug_annotation_string_values
            iids = [table.add(iid=len(table) + 1, str=text.encode()).iid for text in distinct.to_pylist()]
            distinct = _number(DebugAnnotation, "string_value_iid", np.array(iids))
        else:
            field = "bool_value" if pa.types.is_boolean(distinct.type) else "int_value"
            distinct = _number(DebugAnnotation, field, distinct.cast(pa.int64()).to_numpy())
    annotation = join(DebugAnnotation(name_iid=key).SerializeToString(), distinct)
    return pick(optional(join(*_nested(TrackEvent, "debug_annotations", annotation))), index)


def _text(message: Any, field: str, texts: pa.DictionaryArray, table: Any) -> pa.Array:
    iids = [table.add(iid=len(table) + 1, name=text).iid for text in texts.dictionary.to_pylist()]
    return pick(_number(message, field, np.array(iids, np.int64)), texts.indices)


def _tag(message: Any, field: str, wire_type: int) -> bytes:
    return _varints(np.array([message.DESCRIPTOR.fields_by_name[field].number << 3 | wire_type]))[0].as_py()


def _number(message: Any, field: str, values: Array) -> pa.Array:
    return _varints(values, _tag(message, field, _VARINT))


def _fixed(message: Any, field: str, values: Array) -> pa.Array:
    raw = pa.Array.from_buffers(pa.binary(8), len(values), [None, pa.py_buffer(np.ascontiguousarray(values))])
    return join(_tag(message, field, _FIXED64), raw)


def _nested(message: Any, field: str, *pieces: pa.Array, prefix: bytes = b"") -> list[pa.Array]:
    """The pieces of a field that holds a message: its tag and length, then those of the message."""
    lengths = sum(pc.binary_length(piece).fill_null(0).to_numpy() for piece in pieces)
    return [_varints(np.asarray(lengths), prefix + _tag(message, field, _NESTED)), *pieces]


def _varints(values: Array, prefix: bytes = b"") -> pa.Array:
    """`prefix`, then seven bits a byte, low bits first, with the top bit set on all bytes but the last."""
    rest = values.astype(np.int64).view(np.uint64)
    width = max(-(-int(rest.max(initial=0)).bit_length() // 7), 1)
    cells = np.empty((len(rest), len(prefix) + width), np.uint8)
    used = np.ones(cells.shape, bool)
    cells[:, : len(prefix)] = list(prefix)
    lengths = np.full(len(rest), len(prefix) + 1, np.int32)
    for column in range(len(prefix), cells.shape[1] - 1):
        more = rest > 0x7F
        cells[:, column] = rest.astype(np.uint8) & 0x7F | more.view(np.uint8) << 7
        used[:, column + 1] = more
        lengths += more
        rest = rest >> np.uint64(7)
    cells[:, -1] = rest
    offsets = np.zeros(len(rest) + 1, np.int32)
    np.cumsum(lengths, out=offsets[1:])
    return pa.Array.from_buffers(pa.binary(), len(rest), [None, pa.py_buffer(offsets), pa.py_buffer(cells[used])])
