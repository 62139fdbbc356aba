"""A hash of a whole cubin, for CUPTI to name code by.

CUPTI's own CRC reads a cubin's size and about 25 of its bytes, so two builds of one kernel often have the same. It
takes another function, and calls that as a module is loaded. There a wait for the GIL could deadlock, so it is in C.
"""

import ctypes
import hashlib
import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from tilelang.contrib.cc import get_cc

from tl_trace.passes.cache_files import cache_file

_SOURCE = """
#include <stdint.h>
#include <string.h>
extern "C" void hash(const char* cubin, size_t size, uint64_t* result) {
  uint64_t sum = size;
  for (size_t at = 0; at < size; at += 8) {
    uint64_t word = 0;
    if (size - at >= 8) memcpy(&word, cubin + at, 8); else memcpy(&word, cubin + at, size - at);
    sum = (sum ^ word) * 0x9e3779b97f4a7c15;
    sum ^= sum >> 32;
  }
  *result = sum;
}
"""


@cache
def function() -> Any:
    """Compiled once, beside TileLang's cache. None without the compiler that TileLang needs for its own host code."""
    with tempfile.TemporaryDirectory() as scratch:
        name = hashlib.sha256((_SOURCE + os.uname().machine).encode()).hexdigest()
        path = cache_file(f"{name}.so") or Path(scratch, f"{name}.so")
        try:
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                made = path.with_suffix(f".{Path(scratch).name}")
                command = [get_cc() or "cc", "-O2", "-shared", "-fPIC", "-x", "c++", "-", "-o", str(made)]
                subprocess.run(command, input=_SOURCE, text=True, capture_output=True, check=True)
                made.replace(path)
            return ctypes.CDLL(str(path)).hash
        except (OSError, subprocess.CalledProcessError):
            return None


def hash_of(cubin: bytes) -> int:
    result = ctypes.c_uint64()
    if function() is not None:
        function()(cubin, ctypes.c_size_t(len(cubin)), ctypes.byref(result))
    return result.value
