"""Reads the slots of a kernel's launches: their headers, and where their whole batches lie."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tl_trace.data.model import Array
from tl_trace.data.options import Selection, selects
from tl_trace.data.record_format import HEADER_RECORDS, RECORD_BYTES, RECORD_WORDS, LaunchFields, Layout, choosing


@dataclass(frozen=True)
class Plan:
    """The shape of one launch's buffer."""

    grid: tuple[int, int, int]
    blocks: range  # those that record
    writers: int  # per block
    capacity: int
    slot: int

    @property
    def slots(self) -> int:
        return len(self.blocks) * self.writers

    @property
    def records(self) -> int:
        return self.slots * self.slot

    @cached_property
    def size(self) -> int:
        """In bytes."""
        return self.records * RECORD_BYTES

    @cached_property
    def fields(self) -> LaunchFields:
        return LaunchFields(capacity=self.capacity, slot=self.slot, **choosing(self.blocks))


@dataclass(frozen=True)
class Launch:
    number: int
    index: int
    plan: Plan
    launch_id: int
    shape: int = 0
    timer: tuple[int, int] | None = None  # the global timer at its start and end, over all its blocks


@dataclass
class Slots:
    """A row per writer that ran to its end."""

    launch: Array  # an index into the launches
    block: Array
    writer_index: Array  # which of its block's writers
    sm: Array
    cycles: Array  # at start and end
    timer: Array  # likewise
    wanted: Array  # records
    capacity: Array
    first: Array  # its first record after the header, in the buffer

    def __len__(self) -> int:
        return len(self.launch)


def read(buffer: Array, launches: list[Launch], chosen: Selection) -> Slots:
    """`buffer` has a row of words per record, launch after launch. Only blocks in `chosen`, if any, are kept."""
    plans = [launch.plan for launch in launches]
    counts = np.array([plan.slots for plan in plans], np.int64)
    launch = np.repeat(np.arange(len(plans)), counts)
    slot = steps(counts)

    def spread(values: list[int]) -> Array:
        return np.array(values, np.int64)[launch]

    sizes = np.array([plan.records for plan in plans], np.int64)
    start = (np.cumsum(sizes) - sizes)[launch] + slot * spread([plan.slot for plan in plans])
    row, writer_index = np.divmod(slot, spread([plan.writers for plan in plans]))
    block = spread([plan.blocks.start for plan in plans]) + row * spread([plan.blocks.step for plan in plans])
    seal = buffer[start + 2]
    kept = (seal[:, 0] == spread([each.launch_id for each in launches])) & selects(chosen, block)
    start, seal = start[kept], seal[kept].astype(np.int64)
    clocks = buffer.view(np.int64)[start[:, None] + [0, 1]]
    capacity = spread([plan.capacity for plan in plans])[kept]
    sm, wanted = seal[:, 1] & 0x7FFF, seal[:, 2]
    return Slots(
        launch[kept],
        block[kept],
        writer_index[kept],
        sm,
        clocks[..., 0],
        clocks[..., 1],
        wanted,
        capacity,
        start + HEADER_RECORDS,
    )


@dataclass
class Batches:
    """A row per stored batch, by writer and in the order of storing."""

    writer: Array
    word: Array  # where it starts in the buffer
    number: Array  # an index into the layout's batches

    def take(self, rows: Array) -> "Batches":
        return Batches(self.writer[rows], self.word[rows], self.number[rows])


def batches(buffer: Array, slots: Slots, layout: Layout) -> tuple[Batches, Array, Array]:
    """The usable batches, the records that each writer dropped, and whether its records are damaged."""
    stored = np.minimum(slots.wanted, slots.capacity)
    writer = np.repeat(np.arange(len(slots), dtype=np.int32), stored)
    record = np.repeat(slots.first - (np.cumsum(stored) - stored), stored)
    record += np.arange(len(record))
    number = buffer[:, 0][record]
    heads = np.flatnonzero(number)
    writer, record, number = writer[heads], record[heads], number[heads] - 1
    damaged = np.zeros(len(slots), bool)
    damaged[writer[number >= len(layout.batches)]] = True
    number = np.minimum(number, len(layout.batches))
    lengths = np.array([*(batch.records for batch in layout.batches), 1])[number]
    stop = record + lengths
    limit = (slots.first + stored)[writer]
    following = np.minimum(np.append(record[1:], np.iinfo(np.int64).max), limit)
    overflowed = slots.wanted > slots.capacity
    damaged[writer[(stop != following) & ~(overflowed[writer] & (following == limit) & (stop > limit))]] = True
    total = np.bincount(writer, lengths, len(slots))
    damaged |= np.where(overflowed, total < stored, total != stored)

    usable = ~damaged[writer]
    kept = stored
    if overflowed.any():  # stop where the writer last held no reading back
        settled = usable & (stop <= limit) & np.array([*(batch.settled for batch in layout.batches), False])[number]
        last = slots.first.copy()
        np.maximum.at(last, writer[settled], stop[settled])
        kept = np.where(overflowed, last - slots.first, stored)
        usable &= stop <= (slots.first + kept)[writer]
    found = Batches(writer, record * RECORD_WORDS, number)
    return found if usable.all() else found.take(usable), slots.wanted - kept, damaged


def steps(counts: Array) -> Array:
    """0 up to each count in turn: [2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
