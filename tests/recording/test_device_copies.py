"""A GPU's copies come through a small pinned buffer whole, with the host's memory in place of the card's."""

import ctypes
import threading

import numpy as np
import pytest

from tl_trace import devices


class HostGpu(devices.Gpu):
    def __init__(self):
        self._staging_lock = threading.Lock()

    def mapped(self, words):
        return np.ones(words, np.uint32)

    def _now(self, name, *args):
        values = [each.value for each in args[:-1]]
        to, step, start, pitch, width, rows = values if "2D" in name else (values[0], 0, values[1], 0, values[2], 1)
        assert width * rows <= devices._STAGING_BYTES
        for row in range(rows):
            ctypes.memmove(to + row * step, start + row * pitch, width)


@pytest.mark.parametrize("rows, words", [(0, 4), (1, 4), (7, 4), (4, 4), (3, 16), (5, 37)])
def test_reading_and_clearing(monkeypatch, rows, words):
    monkeypatch.setattr(devices, "_STAGING_BYTES", 64)
    gpu, memory = HostGpu(), np.arange(1, 401, dtype=np.uint32).reshape(10, 40)
    flat, strided = np.empty((2, rows, words), np.uint32)
    gpu.read(memory.ctypes.data, flat)
    gpu.read(memory.ctypes.data, strided, memory.strides[0])
    assert flat.ravel().tolist() == list(range(1, flat.size + 1)) and (strided == memory[:rows, :words]).all()
    gpu.clear(memory.ctypes.data, flat.nbytes)
    assert memory.ravel().tolist() == [0] * flat.size + list(range(flat.size + 1, 401))
