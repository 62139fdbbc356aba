"""Measures what tl_trace and other in-kernel profilers cost, on one Hopper GPU: python -m benchmarks.peers OUT

tl_trace, tileops.trace and FlashInfer's scheme run on the same TileLang kernels. Proton and Mosaic GPU's profiler
run on Triton and JAX kernels of the same shapes and ranges. Each is timed against its own untraced kernel.

The peers need Python 3.12, and one that is missing only leaves its cells blank:

    pip install triton==3.6.0 "jax[cuda13]==0.11.2" absl-py
    pip install --no-deps tileops==0.1.0
"""

import argparse
import os
import sys
from pathlib import Path

import torch

from benchmarks.peers.cases import CASES
from benchmarks.peers.tables import OURS, Results, publish
from benchmarks.turns import Job, cores, require_gpu, take_turns

PROFILERS = {
    OURS: "on_tilelang:ours",
    "mosaic": "on_mosaic:measure",
    "tileops": "on_tilelang:tileops",
    "flashinfer": "on_tilelang:flashinfer",
    "proton": "on_triton:measure",
}
WITHOUT_KERNEL = {("proton", "roles")}  # Triton's language has no hand-written roles


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.peers", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("out", type=Path, help="a folder for the tables and every round's time")
    parser.add_argument("--profilers", nargs="+", choices=PROFILERS, default=list(PROFILERS))
    parser.add_argument("-k", "--only", nargs="+", default=[""], help="only cases whose names hold one of these")
    parser.add_argument("-j", "--jobs", type=int, default=cores(), help="builds at once")
    parser.add_argument("--build-seconds", type=float, default=900, help="the limit on all builds together")
    parser.add_argument("--turn-seconds", type=float, default=20, help="the limit on one measurement")
    args = parser.parse_args()
    cases = [name for name in CASES if any(part in name for part in args.only)]
    if not cases:
        sys.exit(f"--only matches none of {', '.join(CASES)}")
    require_gpu()

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or each JAX process takes most of the GPU's memory
    jobs = {
        f"{profiler}: {case}": Job(f"benchmarks.peers.{PROFILERS[profiler]}", CASES[case])
        for profiler in args.profilers
        for case in cases
        if (profiler, CASES[case].kernel) not in WITHOUT_KERNEL
    }
    results: Results = {profiler: {} for profiler in args.profilers}
    for name, result in take_turns(jobs, args.jobs, args.build_seconds, args.turn_seconds).items():
        profiler, case = name.split(": ")
        results[profiler][case] = result
    publish(results, cases, torch.cuda.get_device_name(), args.out)


if __name__ == "__main__":
    main()
