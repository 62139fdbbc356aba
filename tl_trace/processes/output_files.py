"""Gives each process a trace file of its own, and clears away those of an earlier run.

A process replaces only the file that it wrote itself, or one that was there when its command started and that no
living process holds. Any other name is taken, and it goes on to the next. That needs no host's clock, and nothing
shared between hosts but the folder.
"""

import fcntl
import itertools
import math
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

from filelock import SoftFileLock, Timeout

from tl_trace.data.model import TraceData
from tl_trace.data.process import Rank
from tl_trace.errors import FileError, OptionError
from tl_trace.storage import trace_file
from tl_trace.storage.atomic_write import kind_of, require_replaceable
from tl_trace.storage.run_files import SUFFIX, FileVersion, named_after, process_of, version_of

_LOCK_SECONDS = 2  # a name's lock is held for a rename; one that lasts this long was left by a killed process


@dataclass(frozen=True)
class Destination:
    """Where all processes of one `run`, or of one window, save."""

    stem: str  # the absolute path that was asked for, without its suffix
    run_id: str
    rank: Rank | None  # of the first process
    earlier: tuple[tuple[str, FileVersion], ...]  # the files named after it that were there at the start
    is_window: bool = False

    @staticmethod
    def of(name: str, rank: Rank | None = None) -> "Destination":
        """Refuses a hopeless path before anything is recorded."""
        path = Path(name).absolute()
        if path.suffix != SUFFIX:
            raise OptionError(
                f"-o is {name!r}; give a name that ends in {SUFFIX}, and use `tl-trace export` for other formats"
            )
        folder = next(parent for parent in path.parents if parent.exists())
        if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
            raise FileError(f"cannot write {path}; give another place with -o")
        stem = str(path.with_suffix(""))
        destination = Destination(stem, uuid.uuid4().hex, rank, _files_of(stem))
        require_replaceable(destination.path, "trace")
        return destination

    @staticmethod
    def nowhere() -> "Destination":
        """That of a paused run."""
        return Destination("", "paused", None, ())

    @property
    def path(self) -> str:
        """That of the first process."""
        return _ranked(self.stem, self.rank) + SUFFIX

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def last_change_ns(self) -> int:
        """Of the earlier files, by their disk's clock."""
        return max((changed for _, (_, changed) in self.earlier), default=0)

    def with_files_until(self, last_change_ns: int) -> "Destination":
        """For a worker that lacks the list of earlier files: it is on another host, or the first process has ended."""

        def is_earlier(path: str, version: FileVersion) -> bool:  # an earlier file may be dated in the future
            return version[1] <= last_change_ns and not ((own := process_of(path)) and own.run_id == self.run_id)

        return replace(self, earlier=tuple(each for each in _files_of(self.stem) if is_earlier(*each)))

    def superseded(self) -> list[str]:
        """The earlier files that this command's take the place of: not those of the job's other ranks."""

        def is_ours(path: str) -> bool:
            output = process.output if (process := process_of(path)) else ""
            named = re.fullmatch(rf"{re.escape(os.path.basename(self.stem))}(?:\.rank(\d+))?{SUFFIX}", output)
            if named is None or named[1] is None or self.rank is None:
                return named is not None
            return int(named[1]) == self.rank.number or int(named[1]) >= (self.rank.size or math.inf)

        there = (path for path, version in self.earlier if version_of(path) == version)
        return [path for path in there if path == self.path or is_ours(path)]


class OutputFile:
    """One process's file. Its name is settled when it is first saved."""

    def __init__(self, destination: Destination, is_worker: bool) -> None:
        self.path = ""
        self._destination, self._is_worker = destination, is_worker
        self._replaceable = dict(destination.earlier)
        self._held: BinaryIO | None = None

    def save(self, data: TraceData, rank: Rank | None) -> bool:
        """Does not save a trace with no records where that would cost an earlier one, and then gives False."""
        superseded = [] if self.path else self._destination.superseded()
        if not has_records(data) and any(map(_is_worth_keeping, superseded)):
            return False
        draft = os.path.join(os.path.dirname(self._destination.stem), f".{uuid.uuid4().hex}.part")
        try:
            trace_file.save(data, draft)
            # Nobody else replaces a file that we hold, so only a new name needs its lock.
            if not (self.path and self._move(draft, self.path)):
                self.path = next(path for path in self._names(rank) if self._claim(draft, path, has_records(data)))
            for path in superseded:
                with _locked(path) as locked:
                    if locked and path != self.path and self._may_replace(path):
                        Path(path).unlink(missing_ok=True)
        except (OSError, FileError) as error:
            why = getattr(error.__cause__ or error, "strerror", None) or error
            raise FileError(f"cannot write {self.path or self._destination.path}: {why}") from error
        finally:
            Path(draft).unlink(missing_ok=True)
        return True

    def release(self) -> None:
        """Lets a later run replace the file."""
        if self._held is not None:
            self._held.close()

    def _names(self, rank: Rank | None) -> Iterator[str]:
        stem, first = self._destination.stem, self._destination.rank
        if self._is_worker:
            stem, others = _ranked(stem, rank), (f"worker{number}" for number in itertools.count(1))
            is_own = rank is not None and not (first and (rank.number, rank.size) == (first.number, first.size))
        else:  # rank 0 of a process group that no launcher knows of keeps the name that was asked for
            stem, is_own = _ranked(stem, first or (rank if rank and rank.number else None)), True
            others = (f"run{number}" for number in itertools.count(2))
        yield from [stem + SUFFIX] * is_own
        yield from (f"{stem}.{other}{SUFFIX}" for other in others)

    def _claim(self, draft: str, path: str, over_records: bool) -> bool:
        with _locked(path) as locked:
            return locked and (over_records or not _is_worth_keeping(path)) and self._move(draft, path)

    def _move(self, draft: str, path: str) -> bool:
        if not self._may_replace(path):
            return False
        with suppress(FileNotFoundError):
            shutil.copymode(path, draft)
        shutil.move(draft, os.path.realpath(path))  # a rename, unless a link leads to another disk
        self.release()
        self._held = open(path, "rb")
        with suppress(OSError):  # some shared disks have no locks
            fcntl.flock(self._held, fcntl.LOCK_SH | fcntl.LOCK_NB)
        if version := version_of(path):
            self._replaceable[path] = version
        return True

    def _may_replace(self, path: str) -> bool:
        version = version_of(path)
        if version is None or version != self._replaceable.get(path):
            return version is None
        return path == self.path or (os.path.isfile(path) and kind_of(path) != "baseline" and not is_held(path))


def has_records(data: TraceData) -> bool:
    return bool(len(data.launches) or len(data.durations) or data.run.stopped)


def _is_worth_keeping(path: str) -> bool:
    try:
        return has_records(trace_file.load(path))
    except FileError:  # another release may read it
        return kind_of(path) == "trace"


def is_held(path: str) -> bool:
    """Whether a living process has a lock on a file."""
    try:
        with open(path, "r+b") as file:  # NFS gives an exclusive lock only to a writer
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _files_of(stem: str) -> tuple[tuple[str, FileVersion], ...]:
    return tuple((each, version) for each in named_after(stem) if (version := version_of(each)))


def _ranked(stem: str, rank: Rank | None) -> str:
    return stem if rank is None else f"{stem}.rank{rank.number}"


@contextmanager
def _locked(path: str) -> Iterator[bool]:
    """By a file made with O_EXCL, which also works on disks whose locks hold only within one host."""
    folder, name = os.path.split(path)
    lock = SoftFileLock(os.path.join(folder, f".{name}.lock"))
    try:
        lock.acquire(_LOCK_SECONDS)
    except Timeout:
        yield False
        return
    try:
        yield True
    finally:
        lock.release()
