"""Samples of our own kernels as a GPU gave them, with the machine code and the source that they are of.

To record them anew, on a Hopper GPU:  python -m tests.sampling.recorded
"""

import gzip
import json
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tilelang
import torch

from examples.attention import attention
from examples.gemm import gemm
from examples.roles import roles
from tests.passes.lowering import lower
from tests.sampling import known_stalls
from tl_trace.data.model import Kernel, Run, TraceData
from tl_trace.data.record_format import layouts_in
from tl_trace.passes import sass
from tl_trace.passes.saved_sass import instruction_of
from tl_trace.passes.source_diff import differences
from tl_trace.passes.twin_config import TwinConfig
from tl_trace.sampling.attribution import Build, with_samples
from tl_trace.sampling.cupti import Readout
from tl_trace.sampling.sampler import Sampler
from tl_trace.twins.occupancy import image_of

FOLDER = Path(__file__).with_name("fixtures")
KERNELS = {each.__name__: each for each in (*known_stalls.KERNELS, gemm, roles, attention)}
SYMBOL = "main_kernel"


@cache
def recording(name):
    saved = json.loads(gzip.decompress((FOLDER / f"{name}.json.gz").read_bytes()))
    code = list(map(instruction_of, saved["code"]))
    return saved["source"], code, saved["counts"]


@cache
def light_twin(name):
    source = lower(TwinConfig("markers").applied_to(KERNELS[name]()), config=known_stalls.FAST_MATH)
    if differences(recording(name)[0], source):
        pytest.skip("this TileLang generates other code than that which was sampled")
    return source


def sampler_of(**candidates):
    """One that has sampled these recordings. A recording's name stands for its cubin, and for that cubin's CRC."""
    sampler = Sampler()
    sampler.names_of = lambda cubin: cubin.decode().split()
    for candidate, names in candidates.items():
        readout = sampler.readouts[candidate.strip("_")] = Readout()
        for name in names:
            _, sampler.code[name, SYMBOL], counts = recording(name)
            addresses, stalls, counts = zip(*counts, strict=True)
            indices = {stall: index for index, stall in readout.stalls.items()}
            stalls = [indices.setdefault(stall, len(indices)) for stall in stalls]
            readout.stalls = {index: stall for stall, index in indices.items()}
            readout.add((name, SYMBOL), *map(np.array, (addresses, stalls, counts)))
            readout.count(windows=1, taken=sum(counts))
    return sampler


def builds_of(name, kernel=0, twin=True):
    builds = [Build(kernel, SYMBOL, name.encode, lambda: recording(name)[0])]
    if twin:
        builds.append(Build(kernel, SYMBOL, b"twin".strip, lambda: light_twin(name), layouts_in(light_twin(name))[0]))
    return builds


def attributed(kernels, sampler, builds, **more):
    with mock.patch.object(sass, "cubins_in", lambda image: [image]):
        return with_samples(replace(TraceData(Run(), tuple(kernels)), **more), sampler, builds)


@cache
def trace_of(name, twin=True):
    return attributed([Kernel(name, SYMBOL)], sampler_of(_=[name]), builds_of(name, twin=twin))


def record(folder):
    built = {name: tilelang.compile(each(), pass_configs=known_stalls.FAST_MATH) for name, each in KERNELS.items()}
    sampler = Sampler()
    for name, kernel in built.items():
        arguments = known_stalls.arguments_of(kernel.prim_func)
        sampler.start(torch.cuda.current_device(), name)
        for _ in range(400):
            kernel(*arguments)
        torch.cuda.synchronize()
    sampler.stop()
    if sampler.notes:
        sys.exit(str(*sampler.notes))
    for name, kernel in built.items():
        (cubin,) = sass.cubins_in(image_of(kernel.adapter))
        (function,) = {(each, SYMBOL) for each in sampler.names_of(cubin)} & {*sampler.readouts[name].totals}
        counts = sampler.readouts[name].counts_of(function)
        save(folder / f"{name}.json.gz", torch.cuda.get_device_name(), kernel.get_kernel_source(), cubin, counts)


def save(path, card, source, cubin, counts):
    counts = [[*where, count] for where, count in sorted(counts.items())]
    saved = {"card": card, "source": source, "code": sass.disassemble(cubin)[SYMBOL], "counts": counts}
    path.write_bytes(gzip.compress(json.dumps(saved).encode(), mtime=0))


if __name__ == "__main__":
    record(Path(sys.argv[1]) if sys.argv[1:] else FOLDER)
