"""Ties a `FollowedProcess` to the life of this process: TileLang's import, forks, and each way of ending."""

import os
import signal
import threading
from collections.abc import Callable
from typing import Any

from tl_trace.patches.startup import why_untraceable
from tl_trace.processes import descriptors
from tl_trace.processes.child_commands import identity, is_python
from tl_trace.processes.followed_process import FollowedProcess
from tl_trace.processes.messages import say
from tl_trace.processes.os_functions import replaces
from tl_trace.processes.run_folder import UNTRACEABLE, RunFolder
from tl_trace.processes.settings import RunSettings
from tl_trace.processes.signals import LAST_SAVE_SECONDS, SIGNALS
from tl_trace.processes.threads import within

_followed: list[FollowedProcess] = []  # this process last, after those that it was forked from
_forking = threading.local()


def follow(process: FollowedProcess) -> None:
    _followed.append(process)
    process.settings.pass_on()
    descriptors.keep_open()
    os.register_at_fork(before=_block_signals, after_in_parent=_unblock_signals, after_in_child=_become_worker)
    replaces("_exit")(_after(lambda *_: _end_in_a_hurry()))
    replaces("execv", "execve")(_after(_before_exec))


def start_recording() -> None:
    """Called once TileLang is imported."""
    if reason := why_untraceable():
        if _followed[-1].is_worker:
            _followed[-1].mark_missed()
        if _followed[-1].folder.set_flag(UNTRACEABLE):  # one process says it for all
            say(reason)
        return
    _followed[-1].start_session()
    # After the hook with which the session's patches let go of a forked child.
    os.register_at_fork(after_in_child=lambda: _followed[-1].start_session())


def follow_worker(at_exit: list[Callable[[], None]]) -> None:
    """Called once TileLang is imported in a process that the program started afresh."""
    if _followed or (settings := RunSettings.inherited()) is None:  # this one is itself a `tl-trace run`
        return
    follow(FollowedProcess.joining(settings))
    at_exit.insert(0, end)  # before a report
    start_recording()


def end() -> None:
    try:
        _followed[-1].end()
    finally:
        _followed[-1].stop_watching_signals()


def _end_in_a_hurry() -> None:
    if (process := _followed[-1]).has_work_to_end:
        within(LAST_SAVE_SECONDS, lambda: process.end(hurry=True))
        process.stop_watching_signals()
    else:
        process.folder.leave()


def _before_exec(path: Any = "", *_: Any) -> None:
    process = _followed[-1]
    within(LAST_SAVE_SECONDS, process.save)
    reports = process.settings.first == identity() and not process.settings.paused
    if reports and not isinstance(path, int) and os.path.isfile(path) and not is_python(name := os.fsdecode(path)):
        say(
            f"the program becomes {name}. Unless that is Python or execs it, nothing will report, or tell of a killed "
            "worker or an empty run; start it with subprocess instead"
        )


def _after(first: Callable[..., Any]) -> Callable[..., None]:
    def call(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            first(*args)
        finally:
            original(*args, **kwargs)

    return call


def _block_signals() -> None:
    """Until a child has dropped its parent's handlers, a signal to it would pass for one to the parent."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)


def _unblock_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _become_worker() -> None:
    parent = _followed[-1]
    try:
        parent.forget()
        _followed.append(FollowedProcess(parent.settings, parent.destination, RunFolder(parent.settings.folder)))
    finally:
        _unblock_signals()
