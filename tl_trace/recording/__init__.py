"""Runs traced twins in place of the kernels a program launches, and collects their records."""
