"""The layout of records on the device. The passes emit it and the decoder reads it.

A launch's buffer has a slot per writer of each traced block. A slot is a row of 16-byte records:

    0        cycles (64 bits), global timer (64 bits)       at the writer's start
    1        the same                                       at its end
    2        the launch's id, SM, records wanted, 0         written at its end; a slot without that id is unused
    3...     `capacity` records, then slack for the rest of a batch that began within the capacity

A batch is the clock readings and payloads of one straight stretch of code, held in registers and stored
together, three 32-bit values to a record. The first word of its first record is its number from 1, and that of
the others is 0. What each value means is in the `Layout`, not in the buffer.

In stats mode the slot holds, after its header, four 64-bit numbers per tally: count, total, minimum, maximum.

Apart from that, every launch has a timer, whether or not it keeps records. It is a few cells of two readings of the
global timer. Block n leaves its start in cell n, and every writer raises the end in one of the cells to its own.
"""

import base64
import json
import re
import zlib
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tl_trace.data.model import Site
from tl_trace.data.notes.note import Note
from tl_trace.data.samples import Place
from tl_trace.data.typed_json import from_json, to_json
from tl_trace.data.work import Work

RECORD_BYTES = 16
RECORD_WORDS = 4
VALUES_PER_RECORD = 3
HEADER_RECORDS = 3
TALLY_RECORDS = 2
MOST_RECORDS = 0xFFFF0000  # where a writer's cursor stops counting
TIMER_CELLS = 16
TIMER_STRIDE = 256  # bytes between the cells of one launch


class LaunchFields(NamedTuple):
    """What the host tells a traced launch, as kernel parameters."""

    records: int = 0  # the buffer's address
    launch_id: int = 0
    capacity: int = 0  # records per slot
    slot: int = 0  # a slot's length in records, with header and slack
    timer: int = 0  # the address of its first cell
    # A block's row of slots is `block * scale + offset` in 32 bits, rotated right by `shift`, if that is below `count`.
    scale: int = 0
    offset: int = 0
    shift: int = 0
    count: int = 0  # type: ignore[assignment]
    wanted: int = 0  # a host word where a writer that ran out of room leaves what it needed
    positions: int = 0  # when watching for hangs: a host record per writer of launch id, position, iteration, 0


def choosing(blocks: range) -> dict[str, int]:
    """The fields with which just these blocks record, with no division in the kernel.

    A multiple of the step, times the inverse of the step's odd part, is its quotient followed by zeros. Any other
    number comes out larger than every quotient.
    """
    shift = (blocks.step & -blocks.step).bit_length() - 1
    scale = pow(blocks.step >> shift, -1, 1 << 32)
    return {"scale": scale, "offset": -blocks.start * scale % (1 << 32), "shift": shift, "count": len(blocks)}


LAUNCH_FIELDS = LaunchFields._fields
ADDRESSES = ("records", "timer", "wanted", "positions")  # the fields of 64 bits; the others have 32
ACQUIRE = "tl_trace.acquire"  # fills those fields in, which start as 0: (their address, kernel, grid x, y, z, *scalars)

# A position is 2 * (probe + 1), plus 1 inside it; or one of these.
STARTED, FINISHED = 0, 1

# "wide" is the low half of a clock reading whose high half follows it as "data".
Value = Literal["narrow", "wide", "data"]
Edge = Literal["begin", "end", "instant"]


def word_of(value: int) -> int:
    """Where a batch's nth value lies, in words from the batch's start."""
    return value // VALUES_PER_RECORD * RECORD_WORDS + 1 + value % VALUES_PER_RECORD


@dataclass(frozen=True)
class Event:
    """What one clock reading of a batch means. A reading can end one range and begin the next."""

    probe: int
    edge: Edge
    clock: int  # which value of the batch
    payload: int = -1  # likewise; an int64 takes this value and the next
    dtype: str = ""
    constant: int = 0  # the payload where none is stored; a float's bits


@dataclass(frozen=True)
class Batch:
    values: tuple[Value, ...]
    events: tuple[Event, ...]
    settled: bool = True  # once it is stored, no earlier reading is left in a register

    @property
    def records(self) -> int:
        return -(-len(self.values) // VALUES_PER_RECORD)


@dataclass(frozen=True)
class Layout:
    """All that the host must know of one traced kernel. It travels in a comment of the kernel's source."""

    index: int  # among the function's kernels
    name: str
    file: str
    line: int
    threads: int
    warp_size: int
    roles: tuple[str, ...]
    writers: tuple[tuple[int, int], ...]  # role and thread
    sites: tuple[Site, ...]
    probes: tuple[tuple[int, ...], ...]  # a place in the code that several roles may reach: its site in each, or -1
    batches: tuple[Batch, ...] = ()
    scalars: tuple[str, ...] = ()  # the integers that, with the grid, set the size of a launch; alike in every twin
    needed: str = "0"  # a formula of those: the records for which a writer must have room
    wished: str = "0"  # ... and for which it should, where a trip count depends on data
    queued: tuple[int, ...] = ()  # probes of begin/end pairs that are matched first in, first out
    tallies: int = 0  # in stats mode, one per probe
    dynamic_shared: int = 0  # bytes that the kernel itself asks for
    launch_shared: int = 0  # ... and with a shared buffer
    shared_capacity: int = 0  # with a shared buffer, the most records that a writer can keep
    lines: tuple[tuple[str, int], ...] = ()  # of the kernel's statements
    lost: tuple[Note, ...] = ()  # for each range that the compiler has removed, in whole or in part; and races
    work: Work | None = None
    blocks: int = 0  # of its grid; 0 where that depends on the launch
    cooperative: bool = False  # all its blocks must run at once
    cluster: int = 1  # these two are as in `Kernel`
    cancels_blocks: bool = False
    # In a GPU's light twin, what hardware samples are put on: as in `Kernel.sampled` and `Kernel.sampled_sites`.
    places: tuple[Place, ...] = ()
    warps: tuple[int, ...] = ()
    sampled_sites: tuple[Site, ...] = ()

    @property
    def slack(self) -> int:
        return max([1, *(batch.records for batch in self.batches)]) - 1

    def to_comment(self) -> str:
        packed = base64.b16encode(zlib.compress(json.dumps(self, default=to_json).encode()))
        return f"// tl_trace layout {packed.decode()}\n"


def layouts_in(source: str) -> list[Layout]:
    """The layouts of the traced kernels in generated source, in the order of their launches."""
    texts = (zlib.decompress(base64.b16decode(packed)) for packed in re.findall(r"// tl_trace layout (\w+)", source))
    return sorted((from_json(Layout, json.loads(text), "layout") for text in texts), key=lambda layout: layout.index)
