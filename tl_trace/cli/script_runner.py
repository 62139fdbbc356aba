"""Runs a script or a module in this process, as `python` would."""

import atexit
import builtins
import importlib.util
import io
import os
import runpy
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from tl_trace.errors import FileError
from tl_trace.processes.child_commands import split_options

INTERRUPTED = -signal.SIGINT
_LAUNCHERS = ("torch.distributed.run", "torch.distributed.launch")  # their traces are named after the script


class Script:
    def __init__(self, words: list[str], is_module: bool) -> None:
        self._words, self._is_module = words, is_module
        self._path = Path(os.path.abspath(words[0]))
        self.name = words[0] if is_module else self._path.stem
        folder = self._path if self._path.is_dir() else self._path.resolve().parent
        sys.path[0] = os.getcwd() if is_module else str(folder)
        if is_module and not (self.name.partition(".")[0] and importlib.util.find_spec(self.name.partition(".")[0])):
            raise FileError(f"there is no module {self.name!r}; check its name and that it is installed")
        if not is_module and not self._path.exists():
            raise FileError(f"there is no script {words[0]!r}; check its path, and leave out `python`")
        if is_module and self.name in _LAUNCHERS:
            self.name = next((Path(word).stem for word in words if word.endswith(".py")), self.name)

    def run(self) -> int:
        """Gives the exit code, once all that Python does at its exit is done."""
        sys.argv[:] = self._words
        sys.orig_argv[1:] = [*split_options(sys.orig_argv[1:])[0], *["-m"] * self._is_module, *self._words]
        code = self._exit_code(self._execute)
        interrupted = self._exit_code(threading._shutdown)  # type: ignore[attr-defined]  # waits for threads and pools
        atexit._run_exitfuncs()  # among them multiprocessing's, which waits for its processes
        return code or interrupted

    @staticmethod
    def _exit_code(action: Callable[[], None]) -> int:
        """Prints any traceback."""
        try:
            action()
        except SystemExit as request:
            if request.code is None or isinstance(request.code, int):
                return request.code or 0
            print(request.code, file=sys.stderr)
            return 1
        except BaseException as error:
            ours = (__file__, runpy.__file__, "<frozen runpy>")
            frames = error.__traceback__
            for frame, _ in traceback.walk_tb(frames):
                if frames is None or frame.f_code.co_filename not in ours:
                    break
                frames = frames.tb_next
            sys.excepthook(type(error), error.with_traceback(frames), frames)
            return INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
        return 0

    def _execute(self) -> None:
        main = sys.modules["__main__"] = ModuleType("__main__")  # it outlasts the script, for pools to pickle from
        vars(main)["__builtins__"] = builtins  # where `exec` would put a dictionary
        if self._is_module or self._path.is_dir():  # by the function that Python's own -m calls
            runpy._run_module_as_main(self._words[0] if self._is_module else "__main__", self._is_module)  # type: ignore[attr-defined]
        else:
            main.__file__, main.__loader__ = str(self._path), SourceFileLoader("__main__", str(self._path))
            with io.open_code(str(self._path)) as file:
                code = compile(file.read(), str(self._path), "exec", dont_inherit=True)
            exec(code, vars(main))
