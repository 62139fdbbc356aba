"""The private folder through which a program's processes, `run` and `record` talk. Only its owner can enter it.

    destination.json    where the run saves
    first.json          the id of the first process
    window.json         written by `record`; the window ends early if it goes away
    ending              the first process is about to report, and asks the others to save
    untraceable         the installed TileLang cannot be traced, and a process has said so
    ID.json, ID.lock    a process that has launched a kernel: its status, and a file that it locks while it lives

Each process keeps the folder open, which is how `record` finds it from a process id, and holds a shared lock on it,
so that the last one knows to remove it. A first process that has become a shell by `exec` does neither: the folder
stays for as long as it lives, and its environment names it.

A process that cannot write there, or cannot be traced, leaves an empty file in FOLDER-missed/SECRET, named by its id.
Any user can, as a worker may become another, but only the program's processes know the path.
"""

import fcntl
import json
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from tl_trace.data.typed_json import from_json, to_json
from tl_trace.errors import OptionError, TraceError
from tl_trace.processes.child_commands import VARIABLE
from tl_trace.processes.descriptors import close_own, is_open, moved_up
from tl_trace.processes.output_files import Destination, is_held

POLL_SECONDS = 0.2  # how often a process looks into the folder
ENDING, UNTRACEABLE = "ending", "untraceable"
_PREFIX = "tl_trace-run-"
T = TypeVar("T")


@dataclass(frozen=True)
class Window:
    destination: Destination
    start: float  # by `time.monotonic`, which all processes of a host share
    seconds: float
    samples: bool


@dataclass(frozen=True)
class Progress:
    """How far a process is with one recording."""

    run_id: str = ""
    has_kernels: bool = False
    path: str = ""  # empty until it has saved
    done: bool = False
    problem: str = ""


@dataclass(frozen=True)
class ProcessStatus:
    pid: int
    is_worker: bool
    run: Progress = Progress()
    window: Progress = Progress()
    saw_ending: bool = False  # and has saved since

    def of(self, destination: Destination) -> Progress:
        return next((each for each in (self.run, self.window) if each.run_id == destination.run_id), Progress())


class RunFolder:
    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self._name, self._alive, self._descriptor = uuid.uuid4().hex, list[BinaryIO](), -1
        self._missed = Path(f"{path}-missed")
        with suppress(PermissionError):  # another user's worker, which finds out when it has something to say
            self._open()

    def _open(self) -> None:
        self.path.mkdir(0o700, exist_ok=True)  # a worker may start after the first process has ended
        self._descriptor = moved_up(os.open(self.path, os.O_RDONLY | os.O_DIRECTORY))
        if (status := os.fstat(self._descriptor)).st_uid != os.getuid() or status.st_mode & 0o077:
            close_own(self._descriptor)
            raise TraceError(
                f"{self.path} is not private to this user; use tl-trace as the user who started the program"
            )
        fcntl.flock(self._descriptor, fcntl.LOCK_SH)

    @staticmethod
    def create() -> "RunFolder":
        (folder := RunFolder(os.path.abspath(tempfile.mkdtemp(prefix=_PREFIX)))).write("first", os.getpid())
        return folder

    @staticmethod
    def of_process(pid: int) -> "RunFolder":
        try:
            links, environment = list(Path(f"/proc/{pid}/fd").iterdir()), Path(f"/proc/{pid}/environ").read_bytes()
        except (FileNotFoundError, ProcessLookupError):
            raise OptionError(f"there is no process {pid}; give the id that `tl-trace run --paused` printed") from None
        except PermissionError:
            raise OptionError(f"process {pid} is another user's; only that user can record it") from None
        for link in links:
            with suppress(FileNotFoundError):  # it was closed meanwhile
                if (target := link.readlink()).name.startswith(_PREFIX) and target.is_dir():
                    return RunFolder(str(target))
        for name, _, value in (each.partition("=") for each in os.fsdecode(environment).split("\0")):
            if name == VARIABLE and os.path.isdir(path := json.loads(value)["folder"]):
                return RunFolder(path)
        raise OptionError(f"process {pid} is not under tl-trace; start the program with `tl-trace run --paused`")

    def close(self) -> None:
        """Gives up this process's descriptors, as a forked child must. Its parent's locks stay."""
        for file in self._alive:
            file.close()
        close_own(self._descriptor)

    def leave(self) -> None:
        for file in self._alive:
            file.close()
        with suppress(OSError, ValueError):
            first = self.read("first", int)
            if first and first != os.getpid() and _exists(first) and not self.has_flag(ENDING):
                return
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(self.path)
            shutil.rmtree(self._missed)

    def write(self, name: str, value: Any) -> None:
        draft = self.path / f"{self._name}.part"
        draft.write_text(json.dumps(value, default=to_json))
        draft.replace(self.path / f"{name}.json")

    def read(self, name: str, kind: type[T]) -> T | None:
        try:
            return from_json(kind, json.loads((self.path / f"{name}.json").read_text()), name)
        except FileNotFoundError:
            return None

    def remove(self, name: str) -> None:
        (self.path / f"{name}.json").unlink(missing_ok=True)

    def set_flag(self, name: str) -> bool:
        """Whether this process is the first to set it."""
        try:
            (self.path / name).touch(exist_ok=False)
        except (FileExistsError, FileNotFoundError):
            return False
        return True

    def has_flag(self, name: str) -> bool:
        return (self.path / name).exists()

    def has_ended(self, pid: int) -> bool:
        """Whether all processes that launched kernels have, and the first one or this one, which may be killed."""
        return (self.has_flag(ENDING) or not _exists(pid)) and not any(alive for _, alive in self.statuses())

    def publish(self, status: ProcessStatus) -> None:
        if not self._alive:
            if not is_open(self._descriptor):
                self._open()
            self._alive.append(open(self.path / f"{self._name}.lock", "xb"))
            fcntl.flock(self._alive[0], fcntl.LOCK_EX)
        self.write(self._name, status)

    def statuses(self) -> list[tuple[ProcessStatus, bool]]:
        """Of every process that has launched a kernel, with whether it is still alive."""
        found = [(is_held(str(lock)), self.read(lock.stem, ProcessStatus)) for lock in self.path.glob("*.lock")]
        return sorted(((status, alive) for alive, status in found if status), key=lambda each: each[0].pid)

    def make_room_for_missed(self) -> str:
        for folder, mode in (self._missed, 0o711), (room := self._missed / uuid.uuid4().hex, 0o733):
            folder.mkdir(0o700)
            folder.chmod(mode)
        return str(room)

    def missed(self, destination: Destination) -> set[int]:
        """The ids of the processes that this recording lacks. For a window, those that are still there."""
        pids = {int(path.name) for path in self._missed.glob("*/[0-9]*")}
        return {pid for pid in pids if not destination.is_window or _exists(pid)}

    def workers(self, destination: Destination) -> set[int]:
        """The ids of those that should each leave a file."""
        launched = {each.pid for each, _ in self.statuses() if each.is_worker and each.of(destination).has_kernels}
        return launched | self.missed(destination)

    def wait_until(self, ready: Callable[[ProcessStatus], bool], seconds: float) -> None:
        """For each process that is alive, or until the time is up."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not all(ready(status) for status, alive in self.statuses() if alive):
            time.sleep(0.02)


def _exists(pid: int) -> bool:
    return os.path.exists(f"/proc/{pid}")
