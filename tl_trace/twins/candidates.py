"""Which twins of a function to compile, and what to say of those that are chosen."""

from dataclasses import replace

from tl_trace.data.notes.note import Note
from tl_trace.data.notes.twins import LessDetail, LightTwinHarmed, TwinHarmed
from tl_trace.errors import TwinError
from tl_trace.passes.twin_config import COARSE, GENTLE_STEPS, WAITS_ONLY, WHOLE_LOOPS, TwinConfig
from tl_trace.twins import choice
from tl_trace.twins.choice import Candidate
from tl_trace.twins.occupancy import most_registers
from tl_trace.twins.saved_choices import Choice, ChosenTwin
from tl_trace.twins.twin_compiler import TwinCompiler

_STEP_DOWN = 0.8  # a gentler twin has at most this part of the clock reads of the one before, in some role
_LEAST_SAVED = 4  # clock reads
_RECORDER_REGISTERS = {"markers": 8, "auto": 20, "ops": 20}  # what recording seldom exceeds
_ANY_REGISTERS = 256
_READ_INSTRUCTIONS = 4  # what a clock read is worth
_COSTLY_MARKERS = 0.1  # of the instructions of hot loops
_RECORDED = {
    COARSE: "ranges that include their barriers and waits for MMAs",
    WAITS_ONLY: "only waits for data or other roles, and the work between them,",
    WHOLE_LOOPS: "whole loops",
}


def choose(compiler: TwinCompiler, wanted: TwinConfig, shared_buffer: bool, on_gpu: bool) -> Choice:
    if shared_buffer:
        wanted = replace(wanted, shared_room=_by_index(compiler, compiler.shared_room()))
    wanted = replace(wanted, sampled_detail="ops" if wanted.detail == "ops" else "auto")
    light = replace(wanted, detail="markers")
    marked = on_gpu and any(kernel.sites(light) for kernel in compiler.kernels)
    steps = _steps(compiler, wanted)
    builds = _builds(compiler, [light, *steps, *[replace(light, bare=True)] * marked], len(steps))
    best = list(map(choice.best, builds))
    tried = best[1 : 1 + len(steps)]
    detailed = choice.with_rivals(choice.ladder(tried), builds)
    if best[0].fault or (tried and not detailed):
        raise TwinError(best[0].fault or tried[0].fault)
    worst = TwinHarmed(str(choice.worst(detailed)))  # one note for them all
    chosen = [_chosen(compiler, each, wanted, worst) for each in detailed]
    if detailed and detailed[0] is not tried[0]:
        harm = str(tried[0].harm) if not tried[0].fault else f"a fault ({tried[0].fault})"
        why = LessDetail(wanted.detail, harm, _RECORDED[detailed[0].config.gentle])
        chosen[0] = replace(chosen[0], notes=(why, *chosen[0].notes))
    own = _chosen(compiler, best[0], light, LightTwinHarmed(str(best[0].harm)))
    bare = ChosenTwin(best[-1].config, best[-1].kernels) if marked and not best[-1].fault else None
    costly = bare is not None and _markers_look_costly(compiler, best[0], best[-1])
    return Choice(compiler.stock, replace(own, notes=own.notes + compiler.notes), tuple(chosen), bare, costly)


def _steps(compiler: TwinCompiler, wanted: TwinConfig) -> list[TwinConfig]:
    """The detailed twin, and each gentler one that is a real step down."""
    steps = [wanted] * (wanted.detail != "markers")
    for gentle in GENTLE_STEPS if wanted.detail == "auto" and not wanted.watch else ():
        step = replace(wanted, gentle=gentle)
        reads = (zip(each.clock_reads(step), each.clock_reads(steps[-1]), strict=True) for each in compiler.kernels)
        if any(fewer < _STEP_DOWN * more and more - fewer >= _LEAST_SAVED for own in reads for fewer, more in own):
            steps.append(step)
    return steps


def _builds(compiler: TwinCompiler, configs: list[TwinConfig], steps: int) -> list[list[Candidate]]:
    """Of each twin. Building again doubles the wait: it is for a harmed light twin, or if no telling one is sound."""
    held = [replace(each, blocks_per_sm=_bounds(compiler, _RECORDER_REGISTERS[each.detail])) for each in configs]
    builds = [[each] for each in compiler.candidates(held)]
    telling = {at for at in range(1, 1 + steps) if held[at].gentle < WAITS_ONLY}
    harmed = {at for at in range(1 + steps) if choice.is_worth_another_try(builds[at][0])}
    if 0 in harmed or harmed >= telling:
        again = [(at, other) for at in sorted(harmed) for other in _other_ways(compiler, builds[at][0])]
        for (at, _), build in zip(again, compiler.candidates([other for _, other in again]), strict=True):
            builds[at].append(build)
    return builds


def _bounds(compiler: TwinCompiler, more_registers: int) -> tuple[int, ...]:
    """The blocks per SM of each kernel that could lose one. ptxas spends registers freely unless it has a bound."""
    bounds = []
    for facts, layout, demand in zip(compiler.stock, compiler.layouts, compiler.demands, strict=True):
        own = facts.resources
        blocks = min(own.blocks_per_sm, demand.blocks or own.blocks_per_sm) if own else 0
        tight = own and blocks > 1 and own.registers + more_registers > most_registers(layout.threads, blocks)
        bounds.append(blocks if tight else 0)
    return _by_index(compiler, bounds) if any(bounds) else ()


def _other_ways(compiler: TwinCompiler, tried: Candidate) -> list[TwinConfig]:
    config, harm = tried.config, tried.harm
    if harm.blocks and (bounds := _bounds(compiler, _ANY_REGISTERS)) != config.blocks_per_sm:
        return [replace(config, blocks_per_sm=bounds)]
    sparing = [replace(config, low_registers=True)] * (config.mode == "timeline" and not config.watch)
    unbounded = bool(config.blocks_per_sm) and choice.may_lose_blocks(compiler.stock)
    return (
        [*sparing, *[replace(config, blocks_per_sm=())] * unbounded]
        if harm.spills
        else sparing * bool(harm.more_blocks)
    )


def _by_index(compiler: TwinCompiler, values: list[int]) -> tuple[int, ...]:
    known = {layout.index: value for layout, value in zip(compiler.layouts, values, strict=True)}
    return tuple(known.get(index, 0) for index in range(max(known) + 1))


def _chosen(compiler: TwinCompiler, candidate: Candidate, richest: TwinConfig, if_harmed: Note) -> ChosenTwin:
    given_up = []
    for kernel in compiler.kernels:
        kept = {site.name for site in kernel.sites(candidate.config)}
        lacking = (site.name for site in kernel.sites(richest) if site.name not in kept and site.kind != "arrive")
        given_up.append(tuple(dict.fromkeys(lacking)))
    return ChosenTwin(candidate.config, candidate.kernels, tuple(given_up), (if_harmed,) * any(candidate.harm))


def _markers_look_costly(compiler: TwinCompiler, light: Candidate, bare: Candidate) -> bool:
    """Whether they harm the machine code, or crowd a long loop that no tensor core paces."""
    for kernel, marked, stock in zip(compiler.kernels, light.kernels, compiler.stock, strict=True):
        if marked.code and stock.code and not stock.code.wgmmas and kernel.marks_a_long_loop():
            if marked.code.hot_clock_reads * _READ_INSTRUCTIONS > _COSTLY_MARKERS * stock.code.hot_instructions:
                return True
    return light.harm[:4] > bare.harm[:4]
