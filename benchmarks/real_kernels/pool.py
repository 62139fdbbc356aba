"""Runs each program in a process of its own. They build side by side, and take the card in turn."""

import multiprocessing
import os
import sys
import time
from multiprocessing.connection import wait
from pathlib import Path

_PRELOADED = ["torch", "torch._inductor", "torch._dynamo", "torch.profiler"]  # not TileLang, whose import starts CUDA


def run_all(names: list[str], examples: Path, out: Path, jobs: int, sampled: int | None) -> None:
    out.mkdir(parents=True, exist_ok=True)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    waiting, running, started = list(names), {}, time.monotonic()
    while waiting or running:
        while waiting and len(running) < jobs:
            name = waiting.pop(0)
            (out / f"{name}.json").unlink(missing_ok=True)
            process = context.Process(target=_measure, args=(examples, out, name, sampled), name=name)
            process.start()
            running[process.sentinel] = process
        for process in map(running.pop, wait(list(running))):
            process.join()
            outcome = f"failed; see {out / process.name}.log" if process.exitcode else "measured"
            print(f"[{time.monotonic() - started:4.0f} s] {process.name} {outcome}", flush=True)


def _measure(examples: Path, out: Path, name: str, sampled: int | None) -> None:
    with open(out / f"{name}.log", "w") as log:
        for stream in sys.stdout, sys.stderr:
            os.dup2(log.fileno(), stream.fileno())
    from benchmarks.real_kernels.running import measure

    measure(examples, out, name, sampled)
