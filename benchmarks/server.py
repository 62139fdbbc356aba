"""What `run --paused` and `record` cost a server: `python -m benchmarks.server [--graphs 256] [--layers 150]`.

Several processes hold the model of examples/server.py, half of them under `tl-trace run --paused`. They take turns in
shuffled order on one core, so that all meet the same clocks. A hold-up is the time on the host of one replay or launch.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import ExitStack
from pathlib import Path
from subprocess import PIPE

import numpy as np


def serve(graphs, layers):
    import psutil
    import tilelang
    import torch

    from examples.gemm import gemm
    from examples.server import Model

    batches = range(8, 8 * graphs + 1, 8)
    model = Model("cuda", layers, batches)
    state, product = model.state[:64], model.product[:64]
    multiply = tilelang.compile(gemm(8192, 8192, 8192))
    a, b, c = torch.randn(3, 8192, 8192, dtype=torch.float16, device="cuda")
    multiply(a, b, c)
    calls = {  # with how many are queued at a time
        "graphs": (lambda turn: model.step(batches[turn % graphs]), 1),
        "eager": (lambda turn: model.add(state, product), 256),
        "gemm": (lambda turn: multiply(a, b, c), 8),  # a few launches' records fill `memory`
    }
    cores = os.sched_getaffinity(0)
    print("=", "{}", flush=True)
    for line in sys.stdin:
        name, seconds, *core = line.split()
        os.sched_setaffinity(0, map(int, core) if core else cores)
        (call, queued), count, start = calls[name], 0, time.perf_counter()
        longest, held_up, bursts = 0, [], [start]
        burst = graphs if name == "graphs" else queued
        while count % burst or time.perf_counter() - start < float(seconds):
            before = time.perf_counter()
            call(count)
            took, count = time.perf_counter() - before, count + 1
            longest = max(longest, took)
            if took > 0.01:
                held_up.append((round(1e3 * took), *other_threads()))
            if not count % queued:
                torch.cuda.current_stream().synchronize()
            if not count % burst:
                bursts.append(time.perf_counter())
        torch.cuda.synchronize()
        answer = {"each_us": round(1e6 * np.median(np.diff(bursts)) / burst, 3), "calls": count}
        answer |= {"longest_ms": round(1e3 * longest, 1), "over_10_ms": held_up}
        answer["host_mib"] = round(psutil.Process().memory_info().rss / 2**20, 1)
        answer["device_free_mib"] = torch.cuda.mem_get_info()[0] >> 20
        print("=", json.dumps(answer), flush=True)


def other_threads():
    """The innermost line of tl_trace in each."""
    stacks = (traceback.walk_stack(frame) for frame in sys._current_frames().values())
    ours = (
        [f"{Path(f.f_code.co_filename).name}:{n}" for f, n in stack if "/tl_trace/" in f.f_code.co_filename]
        for stack in stacks
    )
    return [lines[0] for lines in ours if lines and not lines[0].startswith(("script_runner", "signals"))]


def ask(server, request=None):
    if request:
        print(request, file=server.stdin, flush=True)
    return json.loads(next(line for line in server.stdout if line.startswith("= "))[2:])


def pausing(plain, paused, rounds, names=("graphs", "eager"), when="paused"):
    order, core = random.Random(0), max(os.sched_getaffinity(0))
    for name in names:
        answers = {server: [] for server in (*plain, *paused)}
        for _ in range(rounds + 1):
            for server in order.sample(list(answers), len(answers)):
                answers[server].append(ask(server, f"{name} 0.02 {core}"))
        times = np.array([[answer["each_us"] for answer in own[1:]] for own in answers.values()])
        usual = np.median(times[: len(plain)], axis=0)
        theirs, ours = np.split(np.median(times / usual - 1, axis=1), [len(plain)])
        print(f"{name}, {when}: {ours.mean() - theirs.mean():+.2%} of {np.median(usual):.1f} µs; each process:", end="")
        print(*(f" {each:+.1%}" for each in ours), ", and plain", *(f" {each:+.1%}" for each in theirs), sep="")
        first, *later = answers[paused[0]]
        calls = sum(answer["calls"] for answer in later)
        print(
            f"{name}, {when}: {first['host_mib']} MiB, and {later[-1]['host_mib']} MiB {calls:,} calls later",
            flush=True,
        )


def in_and_after_a_capture(layers, rounds):
    """Graphs of the same tensors. Every other one is captured and replayed in a `capture`."""
    import torch

    import tl_trace
    from examples.server import Model

    def captured():
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            model.forward(64)
        return graph

    model = Model("cuda", layers, [64])
    plain = [captured() for _ in range(4)]
    with tl_trace.capture(samples=False):
        graphs = [graph for own in plain for graph in (captured(), own)]
        compare_graphs("in a capture", graphs, rounds)
    compare_graphs("after a capture", graphs, rounds)


def compare_graphs(when, graphs, rounds):
    import torch

    times, order = np.zeros((len(graphs), rounds)), random.Random(0)
    for turn in range(rounds):
        for at in order.sample(range(len(graphs)), len(graphs)):
            start = time.perf_counter()
            for _ in range(5):
                graphs[at].replay()
            torch.cuda.synchronize()
            times[at, turn] = (time.perf_counter() - start) / 5
    traced, plain = np.median(times, axis=1).reshape(-1, 2).T * 1e6
    print(f"graphs, {when}: {traced.mean() / plain.mean() - 1:+.2%}; µs:", traced.round(1), plain.round(1))


def recording(plain, paused, name, seconds, windows):
    print(f"{name}, untraced:", ask(plain, f"{name} 0.5"))
    print(f"{name}, paused:", ask(paused, f"{name} 0.5"), flush=True)
    for _ in range(windows):
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "window.tltrace")
            words = [sys.executable, "-m", "tl_trace", "record", str(paused.pid), f"--seconds={seconds}", "-o", output]
            with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=PIPE, text=True) as record:
                under_load(paused, name, lambda: output.exists() or record.poll() is not None)  # noqa: B023
                assert record.wait() == 0, record.stderr.read()


def under_load(paused, name, is_saved):
    answers = []
    while not is_saved():
        answers.append(ask(paused, f"{name} 0.2"))
    answers.append(ask(paused, f"{name} 0.3"))  # the window's memory is given back
    usual = np.median([answer["each_us"] for answer in answers]).item()  # the window's, if that is the longer part
    whole = answers[-1] | {
        "each_us": usual,
        "calls": sum(answer["calls"] for answer in answers),
        "longest_ms": max(answer["longest_ms"] for answer in answers),
        "over_10_ms": [each for answer in answers for each in answer["over_10_ms"]],
    }
    print(f"{name}, a window and its save:", whole, flush=True)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--graphs", type=int, default=32)
    parser.add_argument("--layers", type=int, default=60, help="each is two TileLang launches and one of torch's")
    parser.add_argument("--processes", type=int, default=3, help="of each kind")
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--seconds", type=float, default=5, help="of a window")
    parser.add_argument("--windows", type=int, default=3)
    parser.add_argument("--loads", nargs="+", default=["graphs", "eager", "gemm"], help="under which to record")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve(args.graphs, args.layers)
    with ExitStack() as stack:

        def start(*words):
            command = [sys.executable, *words, "-m", "benchmarks.server", "--serve", *sys.argv[1:]]
            return stack.enter_context(subprocess.Popen(command, text=True, stdin=PIPE, stdout=PIPE))

        plain = [start() for _ in range(args.processes)]
        paused = [start("-m", "tl_trace", "run", "--paused") for _ in range(args.processes)]
        for server in (*plain, *paused):
            ask(server)
        if args.rounds:
            pausing(plain, paused, args.rounds)
            in_and_after_a_capture(args.layers, args.rounds)
        for name in args.loads if args.windows else ():
            recording(plain[0], paused[0], name, args.seconds, args.windows)
        if args.rounds and args.windows:
            pausing(plain, paused[:1], args.rounds, ["graphs"], "after windows")


if __name__ == "__main__":
    main()
