"""`tl-trace report`."""

import argparse

from tl_trace.trace import load


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE")


def run(args: argparse.Namespace) -> int:
    for path in args.files:
        load(path).report()
    return 0
