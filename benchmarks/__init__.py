"""Measurements of tl_trace. Run each from the repository's root, as `python -m benchmarks.NAME`."""
