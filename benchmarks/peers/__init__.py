"""Measures tl_trace beside other in-kernel profilers. `python -m benchmarks.peers --help`."""
