"""Makes the Python processes that this one starts run startup/sitecustomize.py. It needs only the standard library."""

import itertools
import os
import re
import sys
from collections.abc import Mapping, Sequence
from functools import wraps
from typing import Any

from tl_trace.patches.import_hook import after_import
from tl_trace.processes.os_functions import replaces

VARIABLE = "TL_TRACE_RUN"
_HERE = os.path.dirname(os.path.abspath(__file__))
_STARTUP = os.path.join(_HERE, "startup")
_PYTHON = r"python(3[\d.]*t?)?"
_DROPS_OUR_PATH = re.compile(
    rf"\b{_PYTHON}['\"]?\s+(-[a-zA-Z]+\s+)*?-[bBdOPqRsuv]*[EIS]|\bPYTHONPATH=(?!\S*(PYTHONPATH|{re.escape(_STARTUP)}))"
)
_settings = ""


def pass_on(settings: str) -> None:
    """Also where the program gives a process an environment of its own, or tells Python to ignore that."""
    global _settings
    before, _settings = _settings, settings
    os.environ.update({VARIABLE: settings, "PYTHONPATH": _python_path(os.environ.get("PYTHONPATH", ""))})
    if not before:
        after_import("subprocess", _patch_subprocess)
        after_import("multiprocessing.util", _patch_multiprocessing)
        _patch_os()


def identity() -> str:
    """This process's id and the time of its start, both of which `exec` keeps."""
    with open("/proc/self/stat", "rb") as status:
        return f"{os.getpid()}@{int(status.read().rpartition(b')')[2].split()[19])}"


def _patch_subprocess() -> None:
    popen = sys.modules["subprocess"].Popen
    start = popen.__init__

    @wraps(start)
    def start_followed(process: Any, args: Any, *others: Any, **kwargs: Any) -> None:
        if kwargs.get("env") is not None:
            kwargs["env"] = _environment(kwargs["env"])
        is_list = isinstance(args, list | tuple)
        if is_list and not kwargs.get("shell") and kwargs.get("user") is None:  # who may be unable to read our files
            start(process, _command(args, kwargs.get("executable")), *others, **kwargs)
            process.args = args
        else:
            _tell_if_in_doubt(" ".join(map(str, args)) if is_list else str(args))
            start(process, args, *others, **kwargs)

    popen.__init__ = start_followed


def _patch_multiprocessing() -> None:
    """It gives its workers the flags of their parent."""
    util: Any = sys.modules["multiprocessing.util"]
    spawn = util.spawnv_passfds
    util.spawnv_passfds = wraps(spawn)(lambda path, args, passfds: spawn(path, _command(args, path), passfds))


def _patch_os() -> None:
    """What the program does to `os.environ` goes through `putenv`, so all children that inherit are followed."""
    putenv = os.putenv

    @replaces("putenv")
    def _(original: Any, name: Any, value: Any) -> None:
        original(name, _python_path(os.fsdecode(value)) if os.fsdecode(name) == "PYTHONPATH" else value)

    @replaces("unsetenv")
    def _(original: Any, name: Any) -> None:
        kept = _environment({}).get(os.fsdecode(name))
        putenv(name, kept) if kept else original(name)

    @replaces("system")
    def _(original: Any, command: Any) -> int:
        _tell_if_in_doubt(str(command))
        return original(command)

    @replaces("execv")
    def _(original: Any, path: Any, argv: Any) -> None:
        original(path, _command(argv, path))

    @replaces("execve", "posix_spawn", "posix_spawnp")
    def _(original: Any, path: Any, argv: Any, env: Any, **options: Any) -> Any:
        return original(path, _command(argv, path), env if env is None else _environment(env), **options)


def _environment(given: Mapping[Any, Any]) -> dict[str, str]:
    theirs = {os.fsdecode(name): os.fsdecode(value) for name, value in given.items()}
    return {VARIABLE: _settings} | theirs | {"PYTHONPATH": _python_path(theirs.get("PYTHONPATH", ""))}


def _python_path(theirs: str) -> str:
    entries = theirs.split(os.pathsep) if theirs else []
    return os.pathsep.join([_STARTUP, *(entry for entry in entries if entry != _STARTUP)])


def _command(given: Sequence[Any], executable: Any) -> Any:
    """With -E, -I or -S, Python would not find our sitecustomize. So it runs startup/isolated.py, and that the rest."""
    words = [*map(os.fsdecode, given)]
    path = os.fsdecode(executable) if executable and not isinstance(executable, int) else "".join(words[:1])
    if is_python(path):
        options, program = split_options(words[1:])
        letters = "".join(re.split("[WX]", each)[0] for each in options if re.match(r"-\w", each))
        if not set(letters) & set("EIS") or "".join(program[:1]).startswith(_HERE + os.sep):
            return given
        if program not in ([], ["-c"], ["-m"]) and program[0] != "-":
            return [words[0], *options, os.path.join(_STARTUP, "isolated.py"), *program]
    _tell_if_in_doubt(" ".join(words))
    return given


def is_python(path: str) -> bool:
    return path == sys.executable or bool(re.fullmatch(_PYTHON, os.path.basename(path)))


def split_options(words: list[str]) -> tuple[list[str], list[str]]:
    """Python's own options, and the program with its arguments, which starts with a path, "-", "-c" or "-m"."""
    options, rest = list[str](), iter(words)
    for word in rest:
        if word == "--":
            break
        if word == "-" or not word.startswith("-"):
            return options, [word, *rest]
        if found := re.fullmatch(r"-([^-cmWX]*)([cm])(.*)", word, re.DOTALL):
            flags, kind, target = found.groups()
            return options + [f"-{flags}"] * bool(flags), [f"-{kind}", *[target] * bool(target), *rest]
        takes_next = re.fullmatch(r"-[^-WX]*[WX]|--check-hash-based-pycs", word)
        options += [word, *itertools.islice(rest, bool(takes_next))]
    return options, [*rest]


def _tell_if_in_doubt(command: str) -> None:
    if found := _DROPS_OUR_PATH.search(command):
        from tl_trace.processes.messages import say

        say(f"a command with `{found[0]}` is followed only if its Python has tl_trace installed, and runs without -S")
