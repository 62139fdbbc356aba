"""Every error that tl_trace raises on purpose. Each message names the cause and the next step."""


class TraceError(Exception):
    """The base of tl_trace's errors. The command line prints it as one line and exits with 2."""


class OptionError(TraceError, ValueError):
    """An option or a setting has a value that tl_trace does not take."""


class MarkerError(TraceError):
    """A marker is misused. The message opens with the user's file and line."""

    def __init__(self, file: str, line: int, problem: str) -> None:
        super().__init__(file, line, problem)
        self.file, self.line, self.problem = file, line, problem

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.problem}"


class TwinError(TraceError):
    """A kernel's traced twin cannot be built. The kernel runs untraced, and the report gives this reason."""


class FileError(TraceError):
    """A trace, baseline or export cannot be read or written."""


class ComparisonError(TraceError):
    """Two sides cannot be compared: another card, other shapes, other options, or nothing measured."""
