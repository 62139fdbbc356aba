"""Threads that stay out of the program's way."""

import gc
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}
_SWITCH_SECONDS = 1e-4
_NEVER = 2**31 - 1


def start_thread(action: Callable[[], None]) -> threading.Thread:
    """It takes no signal, so that a program can still block one and wait for it."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULTS)
    try:
        (thread := threading.Thread(target=action, name="tl_trace", daemon=True)).start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return thread


def within(seconds: float, action: Callable[[], None]) -> bool:
    """Whether an action ended in time. It may be stuck behind a hung kernel or another thread's lock."""
    thread = start_thread(action)
    thread.join(seconds)
    return not thread.is_alive()


@contextmanager
def giving_way() -> Iterator[None]:
    """Keeps our work from holding launches up.

    A launch lets go of the GIL several times, and by default would wait 5 ms each time to have it back. And our objects
    could set off a full collection, which takes over 0.1 s once torch is imported; that waits until afterwards.
    """
    interval, thresholds = sys.getswitchinterval(), gc.get_threshold()
    sys.setswitchinterval(min(interval, _SWITCH_SECONDS))
    gc.set_threshold(*thresholds[:2], _NEVER)
    try:
        yield
    finally:
        if interval > _SWITCH_SECONDS:
            sys.setswitchinterval(interval)
        if thresholds[2] != _NEVER == gc.get_threshold()[2]:
            gc.set_threshold(*gc.get_threshold()[:2], thresholds[2])
