"""Traces the kernels of TileLang's own examples, unedited. `python -m benchmarks.real_kernels --help`."""
