"""How often `tl-trace check` cries wolf, and how often it catches and places a planted slowdown of 3%.

    python benchmarks/false_alarms.py OUT                  # measure on the GPU, then evaluate
    python benchmarks/false_alarms.py OUT --short          # 3 processes, for a second machine
    python benchmarks/false_alarms.py OUT --evaluate       # no GPU: evaluate what OUT holds
    python benchmarks/false_alarms.py OUT --evaluate --against OTHER   # OUT's baselines against OTHER's runs

Each process measures every kernel, plain and with the slowdown, in an order of its own. Only samples from
different processes are compared. The processes start together and take turns at the card.
"""

import argparse
import itertools
import json
import multiprocessing
import random
import sys
import tempfile
import time
import traceback
import zipfile
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from threading import BrokenBarrierError

import numpy as np
from scipy.stats import trim_mean

import tl_trace
from tl_trace import baselines
from tl_trace.analysis.comparison import compare_sides
from tl_trace.analysis.measurements import measure
from tl_trace.settings import Settings, parse_share

PLANTED_IN = {"gemm": "mma", "attention": "softmax", "norm": "scale", "reduction": "store"}
PLANTED_ON_CPU = {"cpu_sums": "store"}
SLOWDOWN = 0.03
ARCHIVE = "samples.zip"


def calibrate(built):
    """The delay that slows the untraced kernel by `SLOWDOWN`, found by halving its range of powers of two."""

    def untraced_ns(delay):
        times = tl_trace.profile(built.launcher(delay), launches=0).data.kernels[0].untraced_ns
        return trim_mean(times, 0.2)

    wanted, low, high = untraced_ns(0) * (1 + SLOWDOWN), 7, 15
    for _ in range(8):
        middle = (low + high) / 2
        low, high = (middle, high) if untraced_ns(round(2**middle)) < wanted else (low, middle)
    return round(2 ** ((low + high) / 2))


def prepare(name, device):
    """Builds a kernel and its twin, so that no measuring waits for a compiler."""
    from planted_kernels import build

    built = build(name, device)
    with tl_trace.capture():
        built.launcher(0)()
    return built


def worker(number, count, names, device, folder, card, barrier, deadline):
    import torch

    torch.set_num_threads(1)
    torch.zeros(1, device=device)
    import planted_kernels  # noqa: F401  (TileLang's import is slow; pay for it while others compile)

    kernels = {}

    def meet():
        try:
            barrier.wait(max(0.1, deadline - time.time()))
        except BrokenBarrierError:
            print(f"process {number} goes on without the others", flush=True)

    def attempt(step, *args):
        try:
            step(*args)
        except Exception:
            traceback.print_exc()

    def load(name):
        kernels[name] = prepare(name, device)

    def find_delay(name):
        with card:
            (folder / f"{name}.delay").write_text(str(calibrate(kernels[name])))

    def sample(name, side):
        delay = int((folder / f"{name}.delay").read_text()) if side == "slow" else 0
        with card:
            if time.time() > deadline:
                return
            start = time.perf_counter()
            trace = tl_trace.profile(kernels[name].launcher(delay))
            seconds = time.perf_counter() - start
        start, data = time.perf_counter(), trace.data
        text = baselines.dumps(measure(data))
        raw = {key: data.launches[key].tolist() for key in ("duration_ns", "clock_ghz")}
        raw |= {"untraced_ns": list(data.kernels[0].untraced_ns), "delay": delay, "seconds": seconds}
        raw |= {"summing_seconds": time.perf_counter() - start}
        (folder / f"{name}.{side}.{number}.raw").write_text(json.dumps(raw))
        (folder / f"{name}.{side}.{number}.json").write_text(text, encoding="utf-8")

    own = names[number::count]
    for name in own:
        attempt(load, name)
    meet()
    for name in names:  # from TileLang's disk cache
        if name not in own:
            attempt(load, name)
    meet()
    for name in own:
        attempt(find_delay, name)
    meet()
    if number == 0:
        print(f"built and calibrated, {deadline - time.time():.0f} s left", flush=True)
    jobs = list(itertools.product(kernels, ("plain", "slow")))
    for name, side in random.Random(number).sample(jobs, len(jobs)):
        attempt(sample, name, side)
    meet()  # a process that exits disturbs the one that measures


def record(out, count, device, seconds):
    names = list(PLANTED_ON_CPU if device == "cpu" else PLANTED_IN)
    context, deadline = multiprocessing.get_context("spawn"), time.time() + seconds
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        shared = (count, names, device, Path(scratch), context.Lock(), context.Barrier(count), deadline)
        processes = [context.Process(target=worker, args=(number, *shared)) for number in range(count)]
        for process in processes:
            process.start()
        for process in processes:
            process.join(max(0.1, deadline + 3 - time.time()))
            process.kill()
        with zipfile.ZipFile(out / ARCHIVE, "w", zipfile.ZIP_DEFLATED) as archive:
            for path in sorted(Path(scratch).iterdir()):
                archive.write(path, path.name)


def read(folder):
    """The sides by kernel, variant and process, and each kernel's seconds of measuring."""
    sides, seconds = defaultdict(lambda: defaultdict(dict)), defaultdict(list)
    with zipfile.ZipFile(folder / ARCHIVE) as archive:
        for member in archive.namelist():
            if member.endswith(".json"):
                name, variant, number, _ = member.split(".")
                sides[name][variant][int(number)] = baselines.loads(archive.read(member), member)
                raw = json.loads(archive.read(member.removesuffix("json") + "raw"))
                seconds[name].append(raw["seconds"] + raw["summing_seconds"])
    return sides, seconds


def evaluate(folder, against, settings):
    bases, seconds = read(folder)
    news = read(against)[0] if against else bases
    results = {}
    for name in [name for name in bases if name in news]:
        plain, planted = bases[name]["plain"], (PLANTED_IN | PLANTED_ON_CPU)[name]
        counts = {"plain": Counter(), "slow": Counter()}
        for variant, count in counts.items():
            for (i, base), (j, new) in itertools.product(plain.items(), news[name][variant].items()):
                if against or i != j:
                    kernel = compare_sides(base, new, settings).kernels[0]
                    count[kernel.verdict] += 1
                    if kernel.verdict == "regression" and kernel.cause and planted in kernel.cause.path:
                        count["named"] += 1
        base_ns, plain_ns, slow_ns = (
            np.array([side.kernels[0].untraced_ns.mean for side in sides.values()])
            for sides in (plain, news[name]["plain"], news[name]["slow"])
        )
        results[name] = {
            "card": next(iter(plain.values())).setup.card,
            "processes": len(plain),
            "time_us": round(base_ns.mean() / 1e3, 2),
            "spread_between_processes": f"{base_ns.std(ddof=1) / base_ns.mean():.2%}",
            "plain_over_base": f"{plain_ns.mean() / base_ns.mean() - 1:+.2%}",
            "slowdown_reached": f"{slow_ns.mean() / plain_ns.mean() - 1:+.2%}",
            "measuring_s": {"median": round(np.median(seconds[name]), 2), "max": round(max(seconds[name]), 2)},
            "against_itself": dict(counts["plain"]),
            "against_slowdown": dict(counts["slow"]),
        }
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--short", action="store_true", help="3 processes in place of 11")
    parser.add_argument("--cpu", action="store_true", help="a dry run on TileLang's CPU target")
    parser.add_argument("--seconds", type=float, default=130, help="stop measuring this long after the start")
    parser.add_argument("--evaluate", action="store_true", help="measure nothing")
    parser.add_argument("--against", type=Path, help="the folder of another machine's run")
    parser.add_argument("--floor", type=lambda text: parse_share("--floor", text), default=Settings.noise_floor)
    args = parser.parse_args()
    if not args.evaluate:
        record(args.out, 3 if args.short else 11, "cpu" if args.cpu else "cuda", args.seconds)
    results = evaluate(args.out, args.against, replace(Settings(), noise_floor=args.floor))
    print(json.dumps(results, indent=2))
    return 0 if results else 1


if __name__ == "__main__":
    sys.exit(main())
