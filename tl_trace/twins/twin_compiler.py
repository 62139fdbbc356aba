"""Lowers a function once, compiles twins from that side by side, and finds what the compiler made of each."""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import tilelang
import tvm

from tl_trace import devices
from tl_trace.data.machine_code import MachineCode
from tl_trace.data.notes.note import Note
from tl_trace.data.notes.twins import NoMachineCode
from tl_trace.data.record_format import Layout, layouts_in
from tl_trace.errors import TraceError, TwinError
from tl_trace.passes import hook, line_tags, sass, saved_sass
from tl_trace.passes.instrument_module import AnalysedModule
from tl_trace.passes.source_diff import differences
from tl_trace.passes.twin_config import WHOLE_LOOPS, TwinConfig, untraced
from tl_trace.twins import code_facts, occupancy
from tl_trace.twins.choice import Candidate, Demand, KernelFacts, judged
from tl_trace.twins.compiled_kernels import CompiledFunction, on_compiled
from tl_trace.twins.side_by_side import results_of

Code = dict[str, list[sass.Instruction]]
_NEVER_BUILT = TwinConfig("markers", gentle=WHOLE_LOOPS)  # so no cache can answer for its lowering


class TwinCompiler:
    def __init__(self, compiled: CompiledFunction, stock: Any, build: Callable[[TwinConfig], Any]) -> None:
        """`stock` is the adapter of the user's own build, and `build` gives the JITKernel of a configuration."""
        self._compiled, self._stock, self._build = compiled, stock, build
        with hook.stopping() as lowered:
            build(_NEVER_BUILT)
        assert lowered.functions is not None and lowered.tracker is not None
        self._module, self._one_at_a_time = AnalysedModule(lowered.functions, lowered.tracker), threading.Lock()
        if not self._module.kernels:
            raise TwinError("it does nothing, and the compiler left no code of it")
        self.kernels = [kernel for _, kernel in sorted(self._module.kernels.items())]
        self.layouts = [kernel.layout for kernel in self.kernels]
        self._gpu = cast(devices.Gpu, devices.current("cuda")) if compiled.target == "cuda" else None
        sms = self._gpu.sm_count if self._gpu else 1
        self.demands = [Demand(-(-each.blocks // sms) or None, each.cooperative) for each in self.layouts]
        self.stock = self._facts(stock, self.layouts, {})
        self.notes: tuple[Note, ...] = ()
        self._light = ""  # the source whose tags give the user's lines
        self._own_waits: set[str] = set()  # kernels whose authors wait for each wgmma

    def shared_room(self) -> list[int]:
        assert self._gpu is not None
        with occupancy.loaded(self._stock, self._gpu) as loaded:
            return [loaded.shared_room(layout) for layout in self.layouts]

    def candidates(self, configs: list[TwinConfig]) -> list[Candidate]:
        """The first call has the light twin first, and reads the user's own build meanwhile."""
        jobs: list[Callable[[], Any]] = [partial(self._compile, config) for config in configs]
        builds = results_of(jobs if self._light else [*jobs, self._read_stock])
        if not self._light:
            for needed in (builds[0], builds[-1]):
                if isinstance(needed, Exception):
                    raise needed
            self._light, (code, reasons) = source_of(builds[0][0]), builds.pop()
            self._own_waits = {name for name in code if code_facts.waits_for_each_wgmma(code[name])} - set(reasons)
            self.stock = self._facts(self._stock, self.layouts, code, reasons)
        return [self._candidate(config, build) for config, build in zip(configs, builds, strict=True)]

    def _compile(self, config: TwinConfig) -> tuple[Any, Code]:
        with self._one_at_a_time:
            functions = self._module.recording(config)
        on_compiled.set(lambda adapter: saved_sass.read_ahead(self._cubins(adapter)))  # for this job's thread
        with hook.resuming(functions):
            kernel = self._build(config)
        _link(kernel)
        return kernel.adapter, self._disassembled(kernel.adapter)

    def _read_stock(self) -> tuple[Code, dict[str, str]]:
        code = self._disassembled(self._stock)
        suspect = any(map(code_facts.waits_for_each_wgmma, code.values()))
        return code, code_facts.serialisation_reasons(
            source_of(self._stock), self._compiled.settings
        ) if suspect else {}

    def _cubins(self, adapter: Any) -> list[bytes]:
        return sass.cubins_in(occupancy.image_of(adapter))[:1] if self._gpu else []

    def _disassembled(self, adapter: Any) -> Code:
        try:
            cubins = self._cubins(adapter)
            return saved_sass.functions_in(cubins[0]) if cubins else {}
        except sass.SassError as error:
            self.notes = (NoMachineCode(str(error)),)
            return {}

    def _candidate(self, config: TwinConfig, build: tuple[Any, Code] | Exception) -> Candidate:
        if isinstance(build, Exception):
            return Candidate(config, fault=reason_for(build))
        adapter, code = build
        if len(layouts := layouts_in(source_of(adapter))) != len(self.layouts):
            return Candidate(config, fault="a CUDA postproc removed the comments that list its twin's ranges")
        changed = differences(source_of(self._stock), source_of(adapter))
        fault = self._why_other_code(changed[0][1:]) if changed else ""
        return judged(config, self._facts(adapter, layouts, code), fault, self.stock, self.demands)

    def _why_other_code(self, line: str) -> str:
        """Either recording changed the code, or TileLang would not make this kernel the same way again."""
        target, configs = self._compiled.settings["target"], self._compiled.settings["pass_configs"]
        where = f"(first at `{line[:80]}`)"
        with target, tvm.transform.PassContext(opt_level=3, config=configs):
            fresh = tilelang.lower(untraced(self._compiled.func), target=target).kernel_source
        if differences(source_of(self._stock), fresh):
            return (
                f"TileLang now generates other code for it than it runs {where}; "
                "if a CUDA postproc made the kernel, keep that registered"
            )
        return f"its twin's code differs from its own {where}"

    def _facts(
        self, adapter: Any, layouts: list[Layout], code: Code, reasons: dict[str, str] | None = None
    ) -> tuple[KernelFacts, ...]:
        if self._gpu is None:
            return tuple(KernelFacts(layout.index) for layout in layouts)
        facts = []
        with occupancy.loaded(adapter, self._gpu) as loaded:
            for layout in layouts:
                made = self._machine_code(adapter, layout, code[layout.name]) if layout.name in code else None
                if made is not None:
                    reason = (reasons or {}).get(layout.name, "")
                    made = replace(made, serialised_reason=reason, shared_bytes=loaded.shared_bytes(layout))
                facts.append(KernelFacts(layout.index, loaded.resources(layout), made))
        return tuple(facts)

    def _machine_code(self, adapter: Any, layout: Layout, code: list[sass.Instruction]) -> MachineCode:
        def lines() -> dict[int, tuple[str, int]]:
            light = next(each for each in layouts_in(self._light) if each.index == layout.index)
            places = line_tags.places_of(source_of(adapter), self._light, light)
            return {line: (light.places[at].file, light.places[at].line) for line, at in places.items()}

        facts = code_facts.facts_of(code, lines)
        return replace(facts, serialised=facts.serialised and layout.name not in self._own_waits)


def source_of(adapter: Any) -> str:
    return adapter.get_kernel_source(kernel_only=True)


def _link(kernel: Any) -> None:
    """TileLang has linked a new build's host code for its cache, and would link it again at the first call."""
    adapter, folder = kernel.adapter, getattr(kernel, "_tilelang_cache_path", None)
    if folder and (library := Path(folder, "executable.so")).exists() and not getattr(adapter, "libpath", None):
        adapter.libpath, adapter.executable = str(library), tvm.runtime.load_module(str(library))
    executable_of(adapter)


def executable_of(adapter: Any) -> Any:
    """A GPU build's host module, which takes a run of the C compiler the first time."""
    if not hasattr(adapter, "get_exportable_executable"):
        return None
    executable = adapter.executable = adapter.get_exportable_executable()  # 0.1.12 would make a new one each time
    return executable.jit() if hasattr(type(executable), "jit") else executable


def reason_for(error: Exception) -> str:
    """Why there is no twin, in one line."""
    if isinstance(error, TraceError):
        return str(error)
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    gist = next((line for line in lines if "error" in line.lower() and ":" in line[:-1]), lines[0])
    return f"its twin did not compile ({type(error).__name__}: {gist[:300]})"
