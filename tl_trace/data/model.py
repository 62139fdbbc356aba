"""What a trace holds. Decoding makes a `TraceData`; everything after it only reads one.

    kernel --< launch --< writer --< span >-- site >-- kernel

A writer is the thread that records for one role of one block (one per warpgroup of the role). A site is a
range, wait or instant at one place in one role of one twin. Tables refer to each other by row number.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, get_args

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tl_trace.data.machine_code import MachineCode, Resources
from tl_trace.data.notes.note import Note
from tl_trace.data.process import Process
from tl_trace.data.samples import SAMPLES, SampledCode, Sampling
from tl_trace.data.work import Work

Kind = Literal["range", "instant", "wait", "arrive", "copy"]
MOMENTS = ("instant", "arrive")  # the kinds that have no duration
RangeOp = Literal["load", "store", "mma", "softmax", "reduce", "compute", "loop", "mixed"]
WaitOp = Literal["data", "space", "mbarrier", "mma", "cp.async", "store", "block", "cluster", "grid"]
Op = Literal["", RangeOp, WaitOp]
Detail = Literal["ops", "auto", "waits", "markers"]  # most clock reads first
DETAILS: tuple[Detail, ...] = get_args(Detail)
Mode = Literal["timeline", "stats"]
Buffer = Literal["global", "shared"]
Array = NDArray[Any]


@dataclass(frozen=True)
class Site:
    """A place where spans come from.

    `kind`: a "range" of work; an "instant" that the user marked; a "wait"; an "arrive", the instant at which a
    role signals a barrier; a "copy" in flight, from its issue to its first observed completion (an upper bound).

    `op` of a range: "load" (from global memory), "store" (to it), "mma", "softmax", "reduce", "compute", "loop"
    (a loop that holds other ranges) or "mixed". A user's range gets the op of what it holds.
    `op` of a wait: "data" (an mbarrier that a load completes), "space" (an mbarrier in front of a load: the buffer
    is still in use), "mbarrier" (any other), "mma", "cp.async", "store", "block", "cluster" or "grid".
    """

    role: str
    name: str
    kind: Kind = "range"
    op: Op = ""
    kernel: int = 0
    parent: int = -1  # the site that encloses this one, in the same role
    nested: bool = True  # part of the role's tree; false for instants, arrives, copies and crossing ranges
    automatic: bool = False
    file: str = ""
    line: int = 0  # 0 where unknown
    payload: Literal["", "int", "float"] = ""
    includes_waits: bool = False  # holds waits that have no range of their own
    issue_only: bool = False  # only starts asynchronous work
    buffer: str = ""  # what a wait guards or a copy fills
    waits_for: tuple[str, ...] = ()  # the roles that end a wait
    channel: str = ""  # shared by a wait and by the arrives and loads that end it
    depth: int = 0  # of a wait: the barriers in its ring, or the cp.async groups it leaves pending
    twin: int = 0  # an index into its kernel's twins. Each twin has sites of its own; `key` joins them
    places: tuple[int, ...] = ()  # of its kernel's `sampled.places`: those that lie in it, and in no site inside it

    @property
    def key(self) -> tuple[str, Kind, str, str, int]:
        """The same in every twin of its kernel, whatever ranges lie around it there."""
        return self.role, self.kind, self.name, self.file, self.line


def path_of(sites: Sequence[Site], site: int) -> list[int]:
    """The sites around a site, outermost first, and then itself."""
    path = [site]
    while sites[path[0]].nested and sites[path[0]].parent >= 0:
        path.insert(0, sites[path[0]].parent)
    return path


@dataclass(frozen=True)
class Twin:
    """One traced build of a kernel."""

    name: str  # "light", "detailed", "gentle", "gentle 2", ..., or "bare" for one without the user's markers
    detail: Detail
    resources: Resources | None = None
    given_up: tuple[str, ...] = ()  # the names of the ranges that it lacks, of those that the detailed twin has
    cost: float | None = None  # its time over the timing twin's, less one; None where that is not measured
    cost_error: float | None = None  # the standard error of that
    machine_code: MachineCode | None = None


@dataclass(frozen=True)
class Kernel:
    """One `T.Kernel` of one compiled function."""

    label: str  # unique in a trace; the `kernel` column
    name: str = ""  # the device symbol, often "main_kernel"
    function: str = ""  # the qualified name of the Python function
    signature: str = ""  # its parameters' types and shapes
    file: str = ""
    line: int = 0
    threads: int = 0
    roles: tuple[str, ...] = ()
    launch_count: int = 0  # every launch seen, traced or not
    untraced_reason: str = ""  # why the twin could not be built; such a kernel has no sites or launches
    detail: Literal["", Detail] = ""  # that of `shares_twin`
    traced: Resources | None = None  # likewise
    untraced: Resources | None = None  # the user's own build
    slowdown: float | None = None  # the time of `shares_twin` over the undisturbed time, less one
    untraced_ns: tuple[float, ...] = ()  # the time of each untraced launch; from `profile`
    notes: tuple[Note, ...] = ()  # fallbacks, sampling, damaged records
    source: tuple[tuple[str, int, str], ...] = ()  # file, line and text of the kernel's own lines
    twins: tuple[Twin, ...] = ()  # none in format 1, where all launches ran one twin
    shares_twin: int = 0  # the twin that the automatic ranges' figures rest on
    timing_twin: int | None = None  # the one whose launches count as undisturbed; None if it never ran
    scalars: tuple[str, ...] = ()  # the names of the integers that, with the grid, set the size of a launch
    shapes: tuple[tuple[int, ...], ...] = ()  # each is a grid's x, y and z, and then those integers' values
    arguments: tuple[tuple[str, str], ...] = ()  # the names and values that its `@tilelang.jit` function was given
    candidate: str = ""  # from `profile` of several functions: the name of the one that launched it
    cluster: int = 1  # blocks in a cluster
    cancels_blocks: bool = False  # running blocks take over others' work, so not every block of the grid runs
    work: Work | None = None  # its statements' operations and bytes
    machine_code: MachineCode | None = None  # of the user's own build
    sampled: SampledCode | None = None  # what its hardware samples refer to
    sampled_sites: tuple[Site, ...] = ()  # the ranges and waits that they are put on; `parent` indexes this tuple


@dataclass(frozen=True)
class Position:
    """Where a group of writers stood when a kernel hung or faulted."""

    kernel: int
    launch: int
    role: str
    warp: int
    site: int  # -1 before the first mark
    state: Literal["inside", "after", "finished"]
    iteration: int | None
    blocks: tuple[int, ...]


@dataclass(frozen=True)
class Hardware:
    """What the driver says of the card."""

    capability: tuple[int, int]
    max_clock_ghz: float
    memory_gb_per_s: float  # the peak, from the memory's clock and its bus
    l2_bytes: int
    threads_per_sm: int
    registers_per_sm: int
    shared_bytes_per_sm: int
    blocks_per_sm: int


@dataclass(frozen=True)
class Run:
    """Where and how a trace was recorded."""

    card: str = ""  # "NVIDIA H100 80GB HBM3", or "CPU"
    target: str = "cuda"  # "cuda", "hip" or "cpu"
    sm_count: int = 0
    hardware: Hardware | None = None
    detail: Detail = "auto"
    mode: Mode = "timeline"
    buffer: Buffer = "global"
    profiled: bool = False
    flushed_l2: bool = False
    rounds: int = 0  # from `profile`: the traced calls of each function
    rank: int | None = None
    process: Process | None = None
    sampling: Sampling | None = None  # None where it was not tried, or refused; a note says why
    origin_ns: int = 0  # the global timer at `start_ns` 0
    host_uncertainty_ns: float | None = None  # of the host's timeline against the launches
    version: str = ""  # of tl_trace
    tilelang: str = ""
    stopped: str = ""  # why the run was cut short: a hang or a device fault; see `TraceData.positions`
    notes: tuple[Note, ...] = ()


# A row per traced launch, in the order of launch.
LAUNCHES = pa.schema(
    [
        ("launch", pa.int64()),  # its number among all launches of the capture
        ("kernel", pa.int32()),
        ("index", pa.int64()),  # its number among its kernel's launches
        ("grid_x", pa.int64()),
        ("grid_y", pa.int64()),
        ("grid_z", pa.int64()),
        ("blocks", pa.int64()),
        ("traced_blocks", pa.int64()),
        ("start_ns", pa.int64()),
        (
            "duration_ns",
            pa.int64(),
        ),  # from the first block's start to the last one's end; in format 1, of traced blocks
        ("clock_ghz", pa.float64()),
        ("uncertainty_ns", pa.float64()),  # of a comparison between SMs
        ("dropped", pa.int64()),  # records that found no room
        ("twin", pa.int8()),  # an index into its kernel's twins
        ("shape", pa.int32()),  # an index into its kernel's shapes; -1 past the most that are told apart
    ]
)

# A row per launch, traced or not, by kernel and in the order of launch. In a long run, later launches of one twin and
# shape that are within half a percent of each other share a row.
DURATIONS = pa.schema(
    [
        ("kernel", pa.int32()),
        ("index", pa.int64()),  # of the row's first launch, among its kernel's
        ("twin", pa.int8()),
        ("shape", pa.int32()),
        ("count", pa.int64()),
        ("total_ns", pa.int64()),
    ]
)

# A row per writer, sorted by launch, block and warp. The writers of a block share one clock and one line from
# cycles to time: ns = origin_ns + cycles * ns_per_cycle.
WRITERS = pa.schema(
    [
        ("launch", pa.int32()),  # a row of the launches
        ("block", pa.int64()),  # x + grid_x * (y + grid_y * z)
        ("sm", pa.int16()),
        ("role", pa.int16()),  # an index into its kernel's roles
        ("warp", pa.int16()),
        ("origin_ns", pa.float64()),  # the block's start
        ("ns_per_cycle", pa.float64()),
        ("start", pa.int64()),  # cycles from the block's start
        ("cycles", pa.int64()),  # its lifetime
        ("covered", pa.int64()),  # how much of that its spans describe; less after drops or a bad clock
        ("dropped", pa.int64()),
    ]
)

# A row per span, grouped by site, then sorted by writer and start. Empty in stats mode.
SPANS = pa.schema(
    [
        ("site", pa.int32()),
        ("writer", pa.int32()),
        ("start", pa.int64()),  # cycles from the block's start
        ("cycles", pa.int64()),
        ("payload", pa.int64()),  # 0 where the site has none; the float32's bits where it has a float
        ("cut", pa.bool_()),  # still open where its writer's records end, and closed there
    ]
)

# A row per site and writer that met. A cut span adds to `cycles` alone.
TOTALS = pa.schema(
    [
        ("site", pa.int32()),
        ("writer", pa.int32()),
        ("count", pa.int64()),
        ("cycles", pa.int64()),
        ("min", pa.int64()),
        ("max", pa.int64()),
    ]
)

# With the `host` option: a row per kernel, copy or memset that the GPU ran, on the axis of the spans.
HOST = pa.schema(
    [
        ("name", pa.string()),
        ("kind", pa.string()),  # "kernel", "memcpy" or "memset"
        ("stream", pa.int64()),
        ("start_ns", pa.int64()),
        ("duration_ns", pa.int64()),
    ]
)


class Columns:
    """A table of one of the schemas above, held as numpy arrays: `columns["site"]`. One left out is zeros."""

    def __init__(self, schema: pa.Schema, **arrays: Any) -> None:
        self.schema = schema
        rows = len(next(iter(arrays.values()), ()))
        self._arrays = {
            f.name: np.asarray(arrays[f.name] if f.name in arrays else np.zeros(rows), _dtype(f.type)) for f in schema
        }

    def __getitem__(self, name: str) -> Array:
        return self._arrays[name]

    def __len__(self) -> int:
        return len(self._arrays[self.schema.names[0]])

    def take(self, rows: Array | slice) -> "Columns":
        """The rows that an index array, a mask or a slice picks."""
        return Columns(self.schema, **{name: values[rows] for name, values in self._arrays.items()})

    def replace(self, **arrays: Any) -> "Columns":
        return Columns(self.schema, **(self._arrays | arrays))

    def to_arrow(self) -> pa.Table:
        return pa.table(self._arrays, schema=self.schema)

    @staticmethod
    def join(schema: pa.Schema, parts: "list[Columns]") -> "Columns":
        if len(parts) < 2:
            return parts[0] if parts else Columns(schema)
        return Columns(schema, **{name: np.concatenate([part[name] for part in parts]) for name in schema.names})


def _dtype(arrow_type: pa.DataType) -> np.dtype:
    names = {"double": "float64", "string": "object"}
    return np.dtype(names.get(str(arrow_type), str(arrow_type)))


@dataclass(frozen=True, eq=False)
class TraceData:
    """All that one capture recorded."""

    run: Run
    kernels: tuple[Kernel, ...] = ()
    sites: tuple[Site, ...] = ()
    launches: Columns = field(default_factory=lambda: Columns(LAUNCHES))
    writers: Columns = field(default_factory=lambda: Columns(WRITERS))
    spans: Columns = field(default_factory=lambda: Columns(SPANS))
    stats: Columns = field(default_factory=lambda: Columns(TOTALS))  # what stats mode kept; read `totals`
    host: Columns = field(default_factory=lambda: Columns(HOST))
    positions: tuple[Position, ...] = ()
    durations: Columns = field(default_factory=lambda: Columns(DURATIONS))  # read `durations_of`
    samples: Columns = field(default_factory=lambda: Columns(SAMPLES))

    def durations_of(self, kernel: int) -> Columns:
        """A kernel's rows of `durations`. A trace of format 1 has those of its traced launches alone."""
        if len(self.durations):
            first, last = np.searchsorted(self.durations["kernel"], np.array([kernel, kernel + 1], np.int32))
            return self.durations.take(slice(first, last))
        own = self.launches.take(self.launches["kernel"] == kernel)
        alike = {name: own[name] for name in ("kernel", "index", "twin", "shape")}
        return Columns(DURATIONS, **alike, count=np.ones(len(own)), total_ns=own["duration_ns"])

    @cached_property
    def _site_bounds(self) -> Array:
        return np.searchsorted(self.spans["site"], np.arange(len(self.sites) + 1, dtype=np.int32))

    def rows_of(self, site: int) -> slice:
        """The rows of `spans` that belong to a site."""
        return slice(int(self._site_bounds[site]), int(self._site_bounds[site + 1]))

    @cached_property
    def totals(self) -> Columns:
        """Count and cycles per site and writer, in either mode, sorted by site and writer."""
        if not len(self.spans):
            return self.stats
        site, writer, cycles, cut = (self.spans[name] for name in ("site", "writer", "cycles", "cut"))
        first = np.flatnonzero(np.r_[True, (site[1:] != site[:-1]) | (writer[1:] != writer[:-1])])
        count = np.diff(first, append=len(site))
        low = high = cycles
        if cut.any():
            count = count - np.add.reduceat(cut, first, dtype=np.int64)
            low, high = np.where(cut, np.iinfo(np.int64).max, cycles), np.where(cut, 0, cycles)
        return Columns(
            TOTALS,
            site=site[first],
            writer=writer[first],
            count=count,
            cycles=np.add.reduceat(cycles, first),
            min=np.where(count > 0, np.minimum.reduceat(low, first), 0),
            max=np.maximum.reduceat(high, first),
        )

    def to_ns(self, writer: Array, cycles: Array) -> Array:
        """Times in whole nanoseconds on the trace's axis, of cycle counts from their writers' block starts."""
        ns = self.writers["ns_per_cycle"][writer]
        ns *= cycles
        ns += self.writers["origin_ns"][writer]
        return np.rint(ns, out=ns).astype(np.int64)


def starts_of_runs(*keys: Array) -> Array:
    """The first row, and each in which a key differs from the row before."""
    changes = np.zeros(len(keys[0]), bool)
    changes[:1] = True
    for key in keys:
        changes[1:] |= key[1:] != key[:-1]
    return np.flatnonzero(changes)
