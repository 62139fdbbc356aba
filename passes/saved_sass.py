"""Keeps the instructions of builds beside TileLang's cache, as nvdisasm takes 0.4 s however few they are."""

import hashlib
import json
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from tl_trace.passes import sass
from tl_trace.passes.cache_files import cache_file


def read_ahead(cubins: Iterable[bytes]) -> None:
    sass.read_ahead(cubin for cubin in cubins if not ((path := _path(cubin)) and path.exists()))


def functions_in(cubin: bytes) -> dict[str, list[sass.Instruction]]:
    if (path := _path(cubin)) is None:
        return sass.disassemble(cubin)
    with suppress(OSError, zlib.error):  # it is not there, or not yet whole
        saved = json.loads(zlib.decompress(path.read_bytes()))
        return {symbol: list(map(instruction_of, code)) for symbol, code in saved.items()}
    functions = sass.disassemble(cubin)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(zlib.compress(json.dumps(functions).encode(), 1))
    return functions


def instruction_of(saved: list[object]) -> sass.Instruction:
    return sass.Instruction._make([tuple(field) if type(field) is list else field for field in saved])


def _path(cubin: bytes) -> Path | None:
    return cache_file(f"{hashlib.sha256(Path(sass.__file__).read_bytes() + cubin).hexdigest()}.sass")
