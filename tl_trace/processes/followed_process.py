"""One process of a program under `tl-trace run`: its session, its windows, and the thread that looks after them.

A worker starts no thread and takes no signal until it launches a kernel, so that a data loader is left as it was.
"""

import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tl_trace.data.model import TraceData
from tl_trace.data.notes.note import Note
from tl_trace.data.notes.processes import EndedBySignal, LaunchesInWindows, WindowOfProgram
from tl_trace.data.options import Options
from tl_trace.errors import TraceError
from tl_trace.processes.messages import say
from tl_trace.processes.output_files import Destination
from tl_trace.processes.run_folder import ENDING, POLL_SECONDS, ProcessStatus, Progress, RunFolder, Window
from tl_trace.processes.settings import RunSettings
from tl_trace.processes.signals import SignalWatch
from tl_trace.processes.threads import giving_way, start_thread

if TYPE_CHECKING:
    from tl_trace.processes.saved_session import SavedSession

HUNG = 124  # as `timeout` exits
_NOTICEABLE_SECONDS = 0.5  # there are many workers, and most find their twins built
_exit = os._exit


class FollowedProcess:
    def __init__(
        self,
        settings: RunSettings,
        destination: Destination,
        folder: RunFolder,
        report: "Callable[[FollowedProcess], None] | None" = None,
    ) -> None:
        """The first process is given `report`, and calls it when it has ended, however that came about."""
        self.settings, self.destination, self.folder, self._report = settings, destination, folder, report
        self.run: SavedSession | None = None  # from TileLang's import on
        self._window: SavedSession | None = None
        self._window_progress, self._during_window = Progress(), ExitStack()
        self._window_opened = self._window_ends = 0.0
        self._launched = self._ended = self._saw_ending = False
        self._publishing, self._ending, self._switching = threading.Lock(), threading.RLock(), threading.RLock()
        self._said = {""}
        self._signals = SignalWatch(self.save, self._end_by_signal) if report else None

    @staticmethod
    def joining(settings: RunSettings) -> "FollowedProcess":
        """A worker that knows the run only from its environment."""
        folder, destination = RunFolder(settings.folder), settings.destination
        with suppress(PermissionError):  # it runs as another user
            told = folder.read("destination", Destination)
            destination = told or destination.with_files_until(settings.last_change_ns)
        return FollowedProcess(settings, destination, folder)

    @property
    def is_worker(self) -> bool:
        return self._report is None

    @property
    def has_work_to_end(self) -> bool:
        return self._signals is not None

    @property
    def _sessions(self) -> "list[SavedSession]":
        """The innermost first."""
        return [each for each in (self._window, self.run) if each is not None]

    def start_session(self) -> None:
        self.run = self._session(self.settings.options, self.destination, self.settings.paused)
        self.run.session.on_first_launch = self._on_first_launch

    def save(self) -> None:
        for each in self._sessions:
            each.save()

    def end(self, *notes: Note, hurry: bool = False, hung: TraceData | None = None) -> None:
        if self.has_work_to_end and not hurry and hung is None:
            for each in self._sessions:
                each.stop_recording()
        with self._ending:
            if self._ended:
                return
            self._ended = True
            try:
                if hung is not None:
                    self._sessions[0].end_with(hung)
                else:
                    self._close_window(*notes, hurry=hurry)
                    if self.run is not None and self.has_work_to_end and not self.settings.paused:
                        self.run.end(*notes, hurry=hurry)
                if self._report is not None:
                    self._report(self)
            finally:
                self.folder.leave()

    def stop_watching_signals(self) -> None:
        if self._signals is not None:
            self._signals.stop()

    def forget(self) -> None:
        """In a forked child, which has a copy of all this."""
        if self._signals is not None:
            self._signals.forget()
        self._signals, self._ended = None, True
        for each in self._sessions:
            each.file.release()
        self.folder.close()

    def _session(self, options: Options, destination: Destination, paused: bool, held: bool = False) -> "SavedSession":
        from tl_trace.processes.saved_session import SavedSession  # imports TileLang

        saved = SavedSession(options, destination, self.folder, self.is_worker, self._publish, paused, held)
        saved.session.building = self._building
        return saved

    def _end_by_signal(self, number: signal.Signals) -> None:
        self.end(EndedBySignal(number.name), hurry=True)

    def _on_hang(self, data: TraceData) -> None:
        try:
            self.end(hung=data)
        finally:
            _exit(HUNG)  # the main thread is stuck behind the kernel

    def _on_first_launch(self) -> None:
        assert self.run is not None
        self._launched = True
        self._signals = self._signals or SignalWatch(self.save, self._end_by_signal)
        self._publish()
        self._signals.reopen()
        with suppress(OSError):  # which `_publish` has told of
            self._follow_windows()  # one that is open has this launch too
        start_thread(self._look_after)
        try:
            self.run.start_watching(self._on_hang)
        except TraceError as error:
            self._say_once(str(error))

    @contextmanager
    def _building(self, name: str) -> Iterator[None]:
        assert self.run is not None
        self.run.note_kernels()
        if not self.is_worker and self._window is None:
            say(f"building the traced twin of {name} ...")
        started = time.monotonic()
        yield
        seconds = time.monotonic() - started
        if not self.is_worker and self._window is None:
            say(f"{name} took {seconds:.1f} s")
        elif seconds >= _NOTICEABLE_SECONDS:
            say(f"process {os.getpid()}: building the traced twin of {name} took {seconds:.1f} s")

    def _publish(self) -> None:
        with self._publishing:
            if self._launched and self.run is not None:
                window = self._window.progress if self._window else self._window_progress
                try:
                    self.folder.publish(
                        ProcessStatus(os.getpid(), self.is_worker, self.run.progress, window, self._saw_ending)
                    )
                except OSError as error:
                    self._say_once(f"cannot write to {self.folder.path} ({error.strerror}), so the report may lack it")
                    self._say_once((own := self.run.progress).problem)
                    self.mark_missed(bool(own.problem or not (own.done and own.path)))

    def mark_missed(self, missed: bool = True) -> None:
        mark = Path(self.settings.missed, str(os.getpid()))
        with suppress(OSError):
            mark.touch() if missed else mark.unlink()

    def _say_once(self, problem: str) -> None:
        if problem not in self._said:
            self._said.add(problem)
            say(f"process {os.getpid()}: {problem}")

    def _look_after(self) -> None:
        assert self.run is not None
        while not self._ended:
            try:
                for each in self._sessions:
                    each.keep_up()
                self._follow_windows()
                if not self._saw_ending and self.folder.has_flag(ENDING):
                    self.run.save()
                    self._saw_ending = True
                    self._publish()
            except PermissionError:  # it has become another user, which `_publish` has told of
                pass
            except Exception:  # the program goes on, and so must its saving
                self._say_once(traceback.format_exc(limit=-1))
            left = self._window_ends - time.monotonic() if self._window else POLL_SECONDS
            time.sleep(min(max(left, 0), POLL_SECONDS))

    def _follow_windows(self) -> None:
        if (window := self._window) and (not self._is_asked(window) or time.monotonic() >= self._window_ends):
            self._window_ends = time.monotonic()
            window.stop_recording()
            self._close_window()
            window.renew_graphs(lambda: not (self._next_window() or self.folder.has_flag(ENDING)))
        if not self._window and (asked := self._next_window()):
            self._open_window(asked)

    def _is_asked(self, window: "SavedSession") -> bool:
        asked = self.folder.read("window", Window)
        return asked is not None and asked.destination.run_id == window.progress.run_id

    def _next_window(self) -> Window | None:
        asked = self.folder.read("window", Window)
        return asked if asked and asked.destination.run_id != self._window_progress.run_id else None

    def _open_window(self, asked: Window) -> None:
        ends = asked.start + asked.seconds
        with self._switching:
            self._window_progress = Progress(asked.destination.run_id, done=True)
            try:
                if time.monotonic() < ends and not self._ended:
                    self._during_window.enter_context(giving_way())
                    options = replace(self.settings.options, samples=asked.samples)
                    # The first launch must start the sampler, and a run that records would miss launches meanwhile.
                    held = self.settings.paused and not asked.samples
                    time.sleep(max(asked.start - time.monotonic(), 0))
                    began = time.monotonic()
                    self._window = self._session(options, asked.destination, paused=False, held=held)
                    self._window.set_graphs_up()
                    self._window_opened = time.monotonic()
                    self._window_ends = ends + self._window_opened - began
                    self._window.start_watching(self._on_hang)
            except TraceError as error:
                self._window_progress = Progress(asked.destination.run_id, done=True, problem=str(error))
                self._during_window.close()
            self._publish()

    def _close_window(self, *notes: Note, hurry: bool = False) -> None:
        with self._switching, self._during_window:
            if (window := self._window) is None:
                return
            try:
                seconds = min(time.monotonic(), self._window_ends) - self._window_opened
                window.end(WindowOfProgram(seconds), *notes, hurry=hurry)
                self._window_progress = window.progress
            except Exception as error:
                self._window_progress = Progress(window.progress.run_id, done=True, problem=repr(error))
            window.file.release()
            if self.run is not None and not self.settings.paused:
                self.run.session.inner, self.run.session.notes[LaunchesInWindows()] = None, None
            self._window = None
            self._publish()
