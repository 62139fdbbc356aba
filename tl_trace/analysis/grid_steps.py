"""What the grid wastes, and the step that would mend it."""

import math

from tl_trace.analysis.evidence import Evidence, Lead
from tl_trace.analysis.waves import GridUse
from tl_trace.data.formatting import counted, duration, percent, quoted

IDLE = 0.2  # of all SMs' time: then the grid is the limit
NOTICED = 0.08  # likewise: then it is worth a step


def grid_lead(evidence: Evidence) -> Lead | None:
    return _straggler(evidence) or _small_grid(evidence) or _uneven(evidence) or _last_wave(evidence)


def _straggler(evidence: Evidence) -> Lead | None:
    gpu = evidence.gpu
    if gpu.straggler_share < NOTICED or not gpu.slowest:
        return None
    slow = gpu.slowest[0]
    where = "" if slow.range is None else f", with {duration(slow.extra_ns)} more in {quoted(slow.range)}"
    takes = f"block {slow.block} takes {duration(slow.duration_ns)}, {slow.ratio:.1f} times the median{where}"
    site = next((part.site for part in evidence.accounts[0].parts if part.site.name == slow.range), None)
    action = "Split the slow blocks' work among several blocks, or start them first"
    headline = "One block straggles" if gpu.stragglers == 1 else f"{gpu.stragglers} blocks straggle"
    step = evidence.step("straggler", action, takes, site, gpu.straggler_share)
    return Lead(step, 0.9 * step.gain, "straggler", headline)


def _small_grid(evidence: Evidence) -> Lead | None:
    gpu = evidence.gpu
    if not 0 < gpu.blocks <= (1 - NOTICED) * gpu.sm_count:
        return None
    unused = 1 - gpu.blocks / gpu.sm_count
    leaves = f"with {counted(gpu.blocks, 'block')} on {gpu.sm_count} SMs, {percent(unused)} of them have no work"
    many = f"{gpu.sm_count} to {gpu.slots:,}" if gpu.slots and gpu.slots > gpu.sm_count else f"at least {gpu.sm_count}"
    action = f"Launch {many} blocks, with less in each or with the reduction split among them"
    room, hardware = gpu.blocks_per_sm or 1.0, evidence.run.hardware
    if hardware and evidence.kernel.threads and not evidence.uses_tensor_cores:  # smaller blocks may fit more warps
        room = hardware.threads_per_sm / evidence.kernel.threads
    gain = 1 - (1 - unused) / room  # blocks that share an SM also fill each other's stalls
    step = evidence.step("small_grid", action, leaves, None, gain)
    return Lead(step, 0.9 * min(unused, step.gain), "small_grid", "The grid is too small")


def _uneven(evidence: Evidence) -> Lead | None:
    """Blocks that do the same work differ only by how many shared their SM."""
    gpu, idle = evidence.gpu, evidence.gpu.tail_idle_share
    if idle is None or idle < NOTICED or not gpu.uneven or evidence.done and evidence.done.blocks_alike:
        return None
    spread = f"blocks take from {duration(gpu.block_min_ns)} to {duration(gpu.block_max_ns)}, and {_tail(idle)}"
    action = "Start the longest blocks first, or split them" if (gpu.waves or 2) > 1 else "Even out the blocks' work"
    step = evidence.step("uneven_blocks", action, spread, None, max(idle, gpu.empty_slots_share or 0))
    return Lead(step, 0.9 * min(idle, step.gain), "uneven_blocks", "Blocks are uneven")


def _last_wave(evidence: Evidence) -> Lead | None:
    gpu, idle, stock = evidence.gpu, evidence.gpu.tail_idle_share, evidence.kernel.untraced
    if not gpu.waves or gpu.blocks <= gpu.sm_count or stock and stock.blocks_per_sm != gpu.blocks_per_sm:
        return None  # a twin that fits fewer blocks on an SM has waves of its own
    assert gpu.slots
    slots = gpu.slots if gpu.waves > 1 else gpu.sm_count  # within one wave, some SMs get a block more than others
    waves, last = math.ceil(gpu.blocks / slots), (gpu.blocks - 1) % slots + 1
    reckoned = max(0.0, 1 - last / gpu.sm_count) / waves  # the SMs' idle time, if all blocks took as long
    if idle is None and (gpu.uneven or gpu.waves <= 1) or reckoned < NOTICED / 2:
        return None
    if (wasted := reckoned if idle is None else idle) < NOTICED:
        return None
    wastes = f"by arithmetic that idles {percent(wasted)} of the SMs' time" if idle is None else _tail(idle)
    fills = f"wave {waves} fills {last:,} of {slots:,} slots"
    headline = f"The last wave is {'nearly empty' if last <= slots / 4 else 'part empty'}"
    if gpu.waves <= 1:
        fills, headline = f"{last} of {slots} SMs get {waves} blocks and the others {waves - 1}", "SMs get unequal work"
    action = f"Choose tiles that make the number of blocks a multiple of {slots:,}, or just under one"
    gain = max(wasted, 1 - gpu.blocks / (waves * slots))
    step = evidence.step("last_wave", action, f"{fills}, and {wastes}", None, gain)
    return Lead(step, 0.8 * min(max(wasted, reckoned), step.gain), "last_wave", headline)


def waves_sentence(gpu: GridUse) -> str:
    """For a grid that is not the limit."""
    idle = gpu.tail_idle_share
    if gpu.waves is None or gpu.slots is None:
        return "" if idle is None else f"At the launch's end, {_tail(idle)}."
    wastes = "the tail is not measured, as blocks were sampled" if idle is None else _tail(idle)
    if gpu.waves <= 1:
        return f"All {counted(gpu.blocks, 'block')} fit one wave, and {wastes}."
    fills = f"{gpu.last_wave_blocks:,} of {gpu.slots:,} slots"
    return f"The last of {math.ceil(gpu.waves):,} waves fills {fills}, and {wastes}."


def _tail(idle: float) -> str:
    return f"the tail idles {percent(idle)} of the SMs' time"
