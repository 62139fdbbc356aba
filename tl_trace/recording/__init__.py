"""Runs traced twins in place of the kernels a program launches, and collects their records."""

import tilelang  # noqa: F401  (importing it installs our hooks, which must not find a module here half imported)
