"""Traces the kernels of TileLang's own examples and of public libraries, unedited.

    python -m benchmarks.real_kernels harvest EXAMPLES CACHE    collect the kernels; no GPU
    python -m benchmarks.real_kernels lower CACHE               compare traced code with stock; no GPU
    python -m benchmarks.real_kernels run EXAMPLES OUT          results, slowdown and build time; a Hopper GPU
    python -m benchmarks.real_kernels build EXAMPLES OUT        build time alone, one program at a time; a GPU
    python -m benchmarks.real_kernels table OUT                 the table of such a run

EXAMPLES is TileLang's source release, or the `examples` folder in it. To get the release:

    pip install unearth einops
    unearth --no-binary tilelang==0.1.16 --download .

The examples are run as Python programs, so take them from that release only. libraries.py lists the libraries.
"""

import argparse
import os
import sys
import tarfile
import tempfile
from pathlib import Path

from benchmarks.real_kernels.cases import NAMES, REPEATS
from benchmarks.real_kernels.pool import run_all
from benchmarks.real_kernels.results import publish
from benchmarks.turns import cores


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        "python -m benchmarks.real_kernels", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    modes = top.add_subparsers(dest="mode", required=True)
    harvest, lower, run, build, table = map(modes.add_parser, ("harvest", "lower", "run", "build", "table"))
    build.set_defaults(jobs=1, sampled=None, cache=None)
    for mode in (harvest, run, build):
        mode.add_argument("examples", type=Path, help="the source release, or its examples folder")
    for mode in (harvest, lower):
        mode.add_argument("cache", type=Path, help="the folder of harvested kernels and their sources")
    for mode in (run, build, table):
        mode.add_argument("out", type=Path, help="a folder for each kernel's figures and trace")
    for mode in (lower, run, build):
        mode.add_argument("-k", "--only", nargs="+", default=[""], help="only kernels whose names hold one of these")
    for mode in (harvest, lower, run):
        mode.add_argument("-j", "--jobs", type=int, default=cores(), help="processes at once")
    lower.add_argument("--arch", nargs="+", default=["sm_90a", "sm_80", "sm_100a"])
    lower.add_argument("--detail", default="auto", choices=["auto", "ops"])
    lower.add_argument("--stock", action="store_const", const=None, dest="detail", help="only cache the stock sources")
    run.add_argument(
        "--sampled",
        type=int,
        choices=range(REPEATS + 1),
        default=1,
        help=f"how many of a kernel's {REPEATS} timed captures take hardware samples; the others show what those cost",
    )
    run.add_argument("--cache", type=Path, help="TileLang's cache; by default a new one, so that builds are cold")
    return top


def examples_folder(given: Path, scratch: Path) -> Path:
    if given.is_file() and tarfile.is_tarfile(given):
        with tarfile.open(given) as release:
            members = [member for member in release if Path(member.name).parts[1:2] == ("examples",)]
            release.extractall(scratch, members, filter="data")
        given = next(scratch.glob("*/examples"), given)
    if not (given / "gemm").is_dir():
        sys.exit(f"{given} is neither TileLang's source release nor its examples folder; --help says how to get it")
    return given.resolve()


def main() -> int:
    args = parser().parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if args.mode == "harvest":
            from benchmarks.real_kernels.harvesting import harvest

            harvest(examples_folder(args.examples, Path(scratch)), args.cache.resolve(), args.jobs)
            return 0
        if args.mode == "lower":
            from benchmarks.real_kernels import harvesting, lowering

            kernels = [path for path in harvesting.saved(args.cache) if any(part in path.stem for part in args.only)]
            if not kernels:
                sys.exit(f"no kernel in {args.cache} matches; run harvest first, or widen --only")
            return 0 if lowering.sweep(kernels, args.arch, args.detail, args.jobs) else 1

        if args.mode in ("run", "build"):
            names = [name for name in NAMES if any(part in name for part in args.only)]
            if not names:
                sys.exit(f"--only matches none of {', '.join(NAMES)}")
            os.environ["TILELANG_CACHE_DIR"] = str(args.cache or f"{scratch}/cache")
            run_all(names, examples_folder(args.examples, Path(scratch)), args.out, args.jobs, args.sampled)
        return 0 if publish(args.out) else 1


if __name__ == "__main__":
    sys.exit(main())
