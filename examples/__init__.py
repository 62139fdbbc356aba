"""Kernels to trace. Each file runs as a script."""
