"""How often `diff --pair` decides a planted slowdown of 3% in a kernel of 7 µs, and how often it cries wolf.

    python benchmarks/paired.py OUT                # 100 trials with profile's defaults
    python benchmarks/paired.py OUT --repeats 64   # fewer rounds, in less time

A trial is one `profile` of three candidates: the kernel, a second build of it, and that build with a spin in one range.
OUT/trials.jsonl gets each trial's statuses and its times, round by round.
"""

import argparse
import json
import time
from collections import Counter
from pathlib import Path

import numpy as np
from planted_kernels import PLANTED_IN, SLOWDOWN, Built, build, calibrate, card_alone
from turns import require_gpu

import tl_trace

TURN = 10  # trials for which the card is held. Their mean slowdown corrects the spin of the next ones.


def judge(trace, planted):
    found = {"card": trace.data.run.card, "rounds": trace.data.run.rounds}
    for name in ("again", "slow"):
        change = tl_trace.compare(trace, pair=("plain", name)).kernels[0]
        found[name] = {
            "status": change.status,
            "base_ns": change.base_ns.mean,
            "change": change.change_ns.value / change.base_ns.mean,
            "margin": change.change_ns.margin / change.base_ns.mean,
            "named": bool(change.cause and planted in change.cause.path),
        }
    for index, kernel in enumerate(trace.data.kernels):
        rows = trace.data.durations_of(index)
        found[f"{kernel.candidate} rounds"] = {
            "ns": rows["total_ns"].tolist(),
            "twin": [kernel.twins[twin].name for twin in rows["twin"]],
            "untraced_ns": kernel.untraced_ns,
        }
    return found


def summary(trials):
    result = {"card": trials[0]["card"], "trials": len(trials)}
    result["rounds"] = np.median([each["rounds"] for each in trials])
    for name in ("again", "slow"):
        own = [each[name] for each in trials]
        changes = [each["change"] for each in own]
        result[name] = {
            **Counter(each["status"] for each in own),
            "named": sum(each["named"] for each in own),
            "base_us": round(np.median([each["base_ns"] for each in own]) / 1e3, 2),
            "change": f"{np.mean(changes):+.2%}, with a standard deviation of {np.std(changes):.2%}",
            "margin": f"{np.median([each['margin'] for each in own]):.2%}",
        }
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--kernel", choices=PLANTED_IN, default="row_sums")
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--repeats", type=int)
    parser.add_argument("--seconds", type=float, default=300, help="stop this long after the start")
    parser.add_argument("--lock", help="a file to lock while measuring, where others use the card too")
    args = parser.parse_args()
    end, device = time.time() + args.seconds, "cpu" if args.kernel == "cpu_sums" else "cuda"
    if device == "cuda":
        require_gpu()
    args.out.mkdir(parents=True, exist_ok=True)
    lock, first = args.lock or args.out / "card.lock", build(args.kernel, device)
    second = Built(build(args.kernel, device, "second").kernel, first.tensors)
    with tl_trace.capture(samples=False):
        first.launcher(0)(), second.launcher(0)()
    with card_alone(lock):
        delay, trials = calibrate(second, 40), []
    with (args.out / "trials.jsonl").open("w", buffering=1) as file:
        while len(trials) < args.trials and time.time() < end:
            candidates = {"plain": first.launcher(0), "again": second.launcher(0), "slow": second.launcher(delay)}
            with card_alone(lock):
                traces = [
                    tl_trace.profile(candidates, repeats=args.repeats, warmup=6, samples=False)
                    for _ in range(min(TURN, args.trials - len(trials)))
                ]
            turn = [{"delay": delay, **judge(trace, PLANTED_IN[args.kernel])} for trace in traces]
            file.writelines(f"{json.dumps(trial)}\n" for trial in turn)
            trials += turn
            delay = round(delay * np.clip(SLOWDOWN / np.mean([trial["slow"]["change"] for trial in turn]), 0.8, 1.25))
    print(json.dumps({"planted": SLOWDOWN, **summary(trials)}, indent=2))


if __name__ == "__main__":
    main()
