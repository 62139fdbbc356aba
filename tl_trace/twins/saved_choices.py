"""Keeps which twins were chosen beside TileLang's cache, so that no later run lowers or disassembles them again."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import tilelang
from filelock import FileLock

from tl_trace.data.notes.note import Note
from tl_trace.data.typed_json import from_json, to_json
from tl_trace.passes.cache_files import cache_file
from tl_trace.passes.twin_config import TwinConfig
from tl_trace.twins.choice import KernelFacts


@dataclass(frozen=True)
class ChosenTwin:
    config: TwinConfig
    kernels: tuple[KernelFacts, ...]
    given_up: tuple[tuple[str, ...], ...] = ()  # in the order of the kernels
    notes: tuple[Note, ...] = ()


@dataclass(frozen=True)
class Choice:
    stock: tuple[KernelFacts, ...]
    light: ChosenTwin
    detailed: tuple[ChosenTwin, ...]
    bare: ChosenTwin | None = None
    costly_markers: bool = False


def saved_or_made(key: list[object], make: Callable[[], Choice]) -> Choice:
    """Of several processes that need one choice, one makes it while the others wait."""
    own_code = [file.read_text() for file in sorted(Path(__file__).parent.glob("*.py"))]
    digest = hashlib.sha256(json.dumps([key, own_code, tilelang.__version__], default=str).encode()).hexdigest()
    if (path := cache_file(f"{digest}.json")) is None:
        return make()
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        try:
            return from_json(Choice, json.loads(path.read_text()), str(path))
        except (FileNotFoundError, ValueError):  # or its writer was killed half way
            pass
        choice = make()
        path.write_text(json.dumps(choice, default=to_json))
        return choice
