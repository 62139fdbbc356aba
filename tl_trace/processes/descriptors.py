"""File descriptors that we hold in a program which knows nothing of them, and may close them all, as daemons do."""

import fcntl
import os
import resource

_ROOM = 128  # for ours, below the usual limit of 1,024


def moved_up(descriptor: int) -> int:
    """At a number so high that, once closed, it does not go to one of the program's next files."""
    limit = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], 1024)
    try:
        return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, max(limit - _ROOM, 3))
    finally:
        os.close(descriptor)


def is_open(descriptor: int) -> bool:
    return os.path.exists(f"/proc/self/fd/{descriptor}")
