"""A session that lasts for a whole run or a window, and the file that it is saved to, again and again."""

import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace

import pyarrow as pa

from tl_trace.api.capture import recording
from tl_trace.data.model import TraceData
from tl_trace.data.notes.note import Note
from tl_trace.data.notes.processes import SavedWhileRunning
from tl_trace.data.options import Options
from tl_trace.data.process import ClockReading, Process, find_rank
from tl_trace.decoding.host_alignment import with_host
from tl_trace.devices import DeviceError
from tl_trace.errors import FileError
from tl_trace.processes import clock_readings
from tl_trace.processes.messages import say
from tl_trace.processes.output_files import Destination, OutputFile
from tl_trace.processes.run_folder import Progress, RunFolder
from tl_trace.processes.threads import giving_way, within
from tl_trace.recording import graph_capture, graph_replays
from tl_trace.recording.hang_watchdog import watching
from tl_trace.recording.host_timeline import HostTimeline
from tl_trace.recording.readback import finish, kernels_of, snapshot
from tl_trace.recording.session import Session

SAVE_SECONDS = 20  # with the time that a save takes, a kill then loses half a minute at most
_DEVICE_SECONDS = 2  # how long a process that must end waits for its kernels
_MOST_READINGS = 256
_NAP_SECONDS = 0.001


class SavedSession:
    def __init__(
        self,
        options: Options,
        destination: Destination,
        folder: RunFolder,
        is_worker: bool,
        on_progress: Callable[[], None],
        paused: bool = False,
        held: bool = False,
    ) -> None:
        """One that is `held` records nothing until `start_watching`."""
        self.progress = Progress(destination.run_id)
        self.data: TraceData | None = None  # once it has ended
        self.file = OutputFile(destination, is_worker)
        self._destination, self._folder, self._is_worker, self._on_progress = (
            destination,
            folder,
            is_worker,
            on_progress,
        )
        # A profiler would take a GPU in a worker that has no use for one, such as a data loader.
        self._host_later = options.host and is_worker and not paused
        self.session = Session(replace(options, host=options.host and not is_worker and not paused), paused)
        self.session.paused |= held
        self._host = HostTimeline(self.session)
        self.rank, self._clock = find_rank(), list[ClockReading]()
        self._saved_activity, self._queued_activity, self._saved_at = 0, 0, time.monotonic()
        self._clock_tried_at = 0.0
        self._saving, self._stack = threading.RLock(), ExitStack()
        self._trace = self._stack.enter_context(recording(self.session, whole_program=True))

    def set_graphs_up(self) -> None:
        if self.session.paused:
            graph_replays.set_up_all(self.session)

    def renew_graphs(self, has_time: Callable[[], bool]) -> None:
        """For a window that has been saved, as the program goes on."""
        with giving_way():
            graph_capture.renew_all(has_time, _NAP_SECONDS)

    def start_watching(self, on_hang: Callable[[TraceData], None]) -> None:
        """Starts what only a process that launches kernels needs."""
        self.session.paused = self.session.serves_windows
        pa.array([""])  # Arrow imports pandas at its first array, which during a save would hold up launches
        if self.session.options.hang_after is not None and not self.session.paused:
            self._stack.enter_context(watching(self.session, self.session.options.hang_after, on_hang))
        if self._host_later:
            self._stack.enter_context(self._host.recording())

    def keep_up(self) -> None:
        """Called several times a second."""
        self.note_kernels()
        if not self._saving.acquire(blocking=False):
            return
        try:
            if not self._clock and self.data is None and time.monotonic() - self._clock_tried_at >= 1:
                self._read_clocks()  # also while paused, which spares a window the loading of that kernel
            if time.monotonic() - self._saved_at >= SAVE_SECONDS:
                self.save()
        finally:
            self._saving.release()

    def note_kernels(self) -> None:
        rank = find_rank()
        if rank is not None and (self.rank is None or rank.source == "torch.distributed"):
            self.rank = rank  # programs destroy their process group before they end
        if not self.progress.has_kernels and kernels_of(self.session):
            self._advance(has_kernels=True)

    def save(self) -> None:
        """Saves what has run so far, if any of it is new. Launches go on meanwhile."""
        with self._saving:
            activity, self._saved_at = self.session.launch_count, time.monotonic()
            if self.data is None and not self.session.paused and activity != self._saved_activity:
                with giving_way(), suppress(DeviceError):  # the end will tell of a fault
                    self._read_clocks()
                    data = self._write(snapshot(self.session), SavedWhileRunning())
                    if activity == self._queued_activity or data.durations["count"].sum() >= activity:
                        self._saved_activity = activity
                    self._queued_activity = activity  # some may still have been running, so look once more

    def stop_recording(self) -> None:
        """Waits for the kernels. It takes no lock, so a signal or the watchdog can save behind a hung one."""
        if self.data is None:
            finish(self.session)

    def end(self, *notes: Note, hurry: bool = False) -> None:
        """In a hurry it does not wait long for a kernel, and saves what ran before that one."""
        with self._saving:
            if self.data is not None:
                return
            self.note_kernels()
            if hurry and not within(_DEVICE_SECONDS, self.stop_recording):
                return self.end_with(snapshot(self.session), *notes)
            self._read_clocks()
            self._stack.close()
            data = self._trace.data
            if self._host_later:
                data = with_host(data, self._host.events, self._host.last_launch)
            if self.session.inner is not None and not data.kernels and not self._is_worker:
                say("the script traced all its launches itself, so this is its last trace, made with its own options")
                data = self.session.inner.data
            self.end_with(data, *notes)

    def end_with(self, data: TraceData, *notes: Note) -> None:
        with self._saving:
            self.data = self._write(data, *notes)
            self._advance(done=True)

    def _read_clocks(self) -> None:
        devices = list(self.session.timers)
        self._clock_tried_at = time.monotonic() if devices else 0.0
        if len(devices) == 1 and (self._is_worker or self.rank or self._workers()):  # a lone process needs none
            if len(self._clock) >= _MOST_READINGS:
                del self._clock[1::2]
            self._clock += filter(None, [clock_readings.read_clocks(devices.pop())])

    def _workers(self) -> int:
        return len(self._folder.workers(self._destination) - (set() if self._is_worker else {os.getpid()}))

    def _write(self, data: TraceData, *notes: Note) -> TraceData:
        process = Process(
            self._destination.run_id,
            self._destination.name,
            socket.gethostname(),
            os.getpid(),
            self._is_worker,
            self._workers(),
            tuple(self._clock),
            clock_readings.host_clock_error_ns(),
        )
        rank = self.rank.number if self.rank else None
        data = replace(
            data,
            run=replace(data.run, rank=rank, process=process, notes=(*data.run.notes, *notes)),
            host=data.host.take(data.host["name"] != clock_readings.KERNEL_NAME),
        )
        try:
            if data.kernels and self.file.save(data, self.rank):
                self._advance(path=self.file.path, problem="")
        except FileError as error:
            self._advance(problem=str(error))
        return data

    def _advance(self, **changes: object) -> None:
        self.progress = replace(self.progress, **changes)  # type: ignore[arg-type]
        self._on_progress()
