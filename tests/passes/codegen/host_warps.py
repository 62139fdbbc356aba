"""Runs the CUDA twins of plain kernels on the host, a thread for each lane, with a clock that gives known answers."""

import re
import subprocess
from collections import defaultdict
from pathlib import Path

import numpy as np
import tilelang.language as T

from tests.passes.lowering import twin
from tl_trace import passes
from tl_trace.data.model import Kernel, Run
from tl_trace.data.record_format import HEADER_RECORDS, LAUNCH_FIELDS, TIMER_CELLS, TIMER_STRIDE
from tl_trace.decoding.assemble import Recording, assemble
from tl_trace.decoding.slots import Launch, Plan

BLOCKS, LAUNCH_ID, ROOM = 2, 77, 96 * 1024
MAIN = """
{room}
int main(int, char** words) {{
  std::vector<char> buffer(atoi(words[3]), 0x5a);
  unsigned wanted;
  std::vector<char> timer({timer});
  run_blocks({blocks}, {threads}, [&] {{ {kernel}({arguments}); }});
  fwrite(buffer.data(), 1, buffer.size(), stdout);
  fwrite(timer.data(), 1, timer.size(), stdout);
}}
"""


def spend(cycles):
    return T.call_extern("void", "tl::spend", cycles)


def spend_long(cycles):
    """Only TileLang's own functions are taken to be short, so readings around this one have 64 bits."""
    return T.call_extern("void", "spend", cycles)


def on_the_host(func, folder, **build):
    """A function of the kernel's `n` and the writers' capacity, which gives the trace's data."""
    source, layout = twin(func, **build)
    in_lanes = re.search(r"^ +__tlt_(lanes_begin|until)\(", source, re.MULTILINE)
    assert bool(in_lanes) != ("low_registers" in build or "  __tlt_keep_all(" in source)
    device = (Path(passes.__file__).parent / "codegen" / "include" / "target_cuda.h").read_text()
    assert device in source
    source = source.replace(device, '#include "warps.h"\n')
    source = "\n".join(line for line in source.splitlines() if not line.startswith("#include <tl_templates"))
    fields = dict.fromkeys(LAUNCH_FIELDS, 0) | {
        "records": "(long long)buffer.data()",
        "capacity": "atoi(words[2])",
        "slot": f"atoi(words[2]) + {HEADER_RECORDS + layout.slack}",
        "scale": 1,
        "count": BLOCKS,
        "launch_id": LAUNCH_ID,
        "timer": "(long long)timer.data()",
        "wanted": "(long long)&wanted",
    }
    values = {f"tl_trace_{name}": value for name, value in fields.items()} | {"n": "atoi(words[1])"}
    parameters = source.rsplit(f"{layout.name}(", 1)[1].split(")")[0].split(",")
    main = MAIN.format(
        room=f"__tlt_record __tlt_room[{ROOM // 16}];" if "shared_room" in build else "",
        kernel=layout.name,
        blocks=BLOCKS,
        timer=TIMER_CELLS * TIMER_STRIDE,
        threads=layout.threads,
        arguments=", ".join(str(values[parameter.split()[-1]]) for parameter in parameters),
    )
    (folder / "twin.cpp").write_text(f"#include <cstdint>\n#include <cstdio>\n{source}{main}")
    command = ["g++", "-std=c++20", "-pthread", "-w", f"-I{Path(__file__).parent}", "twin.cpp", "-o", "twin"]
    subprocess.run(command, cwd=folder, check=True)

    def run(n, capacity=400):
        slot = capacity + HEADER_RECORDS + layout.slack
        size = BLOCKS * len(layout.writers) * slot * 16
        out = subprocess.check_output([folder / "twin", *map(str, (n, capacity, size))], timeout=60)
        plan = Plan((BLOCKS, 1, 1), range(BLOCKS), len(layout.writers), capacity, slot)
        buffer = np.frombuffer(out[:size], np.uint32).reshape(-1, 4).copy()
        starts, ends = np.frombuffer(out[size:], np.uint64).reshape(TIMER_CELLS, -1)[:, :2].T
        headers = buffer.view(np.uint64).reshape(-1, slot, 2)[:, :2, 1]
        assert (starts[starts > 0].min(), ends.max()) == (headers[:, 0].min(), headers[:, 1].max())
        recording = Recording(
            Kernel("k", roles=layout.roles), layout, [Launch(0, 0, plan, LAUNCH_ID)], buffer, 1.0, 1.0
        )
        data = assemble(Run(mode=build.get("mode", "timeline")), [recording])
        assert data.kernels[0].notes == () and len(data.writers) == BLOCKS * len(layout.writers)
        return data

    return run


def keys(data, table):
    warps = data.writers["warp"][table["writer"]]
    blocks = data.writers["block"][table["writer"]]
    return [(int(b), int(w), data.sites[site].name) for b, w, site in zip(blocks, warps, table["site"], strict=True)]


def spans(data):
    """By block, warp and name: the cycles of each span, in order."""
    found = defaultdict(list)
    for key, cycles in zip(keys(data, data.spans), data.spans["cycles"].tolist(), strict=True):
        found[key].append(cycles)
    return found


def tallies(data):
    columns = (data.totals[column].tolist() for column in ("count", "cycles", "min", "max"))
    return dict(zip(keys(data, data.totals), zip(*columns, strict=True), strict=True))
