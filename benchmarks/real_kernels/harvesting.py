"""Collects the examples' kernels into a cache folder: a file per kernel, with its source locations."""

import hashlib
import multiprocessing
import os
import pickle
import resource
import signal
import sys
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # meta tensors need it; imported once, before the forks

from benchmarks.real_kernels.interception import Example, Request
from benchmarks.turns import one_line

# Other vendors' kernels, whole models, and scripts that test, time or debug other scripts.
SKIPPED = (
    "amd",
    "ascend",
    "cdna",
    "autodd",
    "eval_",
    "maint/",
    "vllm",
    "inference/",
    "plot_layout",
    "iket",
    "autotune_",
)
SKIPPED_PREFIXES = ("test_", "regression_", "benchmark_", "conftest", "__init__")
SECONDS_A_SCRIPT = 15


def harvest(examples: Path, cache: Path, jobs: int) -> None:
    (cache / "kernels").mkdir(parents=True, exist_ok=True)
    done = {path.stem.rsplit(".", 2)[0] for path in saved(cache)}
    waiting = [script for script in _scripts(examples) if short_name(script) not in done]
    running: dict[int, Any] = {}
    # A process per script: examples have helper modules of the same names, and change torch's settings.
    while waiting or running:
        if waiting and len(running) < jobs:
            script = waiting.pop(0)
            process = multiprocessing.get_context("fork").Process(None, _harvest, script, (examples, script, cache))
            process.start()
            running[process.sentinel] = process
            continue
        process = running.pop(wait(list(running))[0])
        process.join()
        if process.exitcode:
            print(f"{process.name}: 0 (its process ended with {process.exitcode})", flush=True)
    print(f"{len(saved(cache))} kernels are in {cache}")


def saved(cache: Path) -> list[Path]:
    return sorted((cache / "kernels").glob("*.pickle"))


def load(path: Path) -> Request:
    return pickle.loads(path.read_bytes())


def short_name(script: str) -> str:
    return script.removesuffix(".py").replace("/", ".").replace("example_", "")


def _scripts(examples: Path) -> list[str]:
    return [
        script
        for path in sorted(examples.rglob("*.py"))
        if not any(word in (script := path.relative_to(examples).as_posix()) for word in SKIPPED)
        and not path.name.startswith(SKIPPED_PREFIXES)
        and "T.Kernel" in path.read_text().replace("ClusterKernel", "Kernel")
    ]


def _harvest(examples: Path, script: str, cache: Path) -> None:
    torch.set_num_threads(1)
    os.chdir(cache)  # some examples write files
    signal.signal(signal.SIGALRM, lambda *_: sys.exit("out of time"))
    signal.alarm(SECONDS_A_SCRIPT)
    resource.setrlimit(resource.RLIMIT_CPU, (2 * SECONDS_A_SCRIPT,) * 2)  # the alarm cannot stop one long torch op
    requests, problem = [], ""
    for device in ("meta", "cpu"):
        example = Example(examples, script, device)
        try:
            example.run()
            problem = ""
        except (Exception, SystemExit) as error:
            problem = f"(stopped at {one_line(error)[:100]})"
        requests = example.requests
        if requests or not problem:
            break
    signal.alarm(0)
    # One kernel a function: the same code at another size teaches little.
    kernels = {request.name: request for request in reversed(requests)}
    for request in kernels.values():
        _save(request, script, cache)
    print(f"{script}: {len(kernels)} {problem}", flush=True)


def _save(request: Request, script: str, cache: Path) -> None:
    digest = hashlib.sha256(f"{request.func.script()}{request.pass_configs}".encode()).hexdigest()[:8]
    if not any(path.stem.endswith(digest) for path in saved(cache)):
        path = cache / "kernels" / f"{short_name(script)}.{request.name}.{digest}.pickle"
        path.write_bytes(pickle.dumps(request))
