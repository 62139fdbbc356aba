"""What `run` tells every process of its program, through the environment."""

import json
import os
from dataclasses import dataclass

from tl_trace.data.options import Options
from tl_trace.data.typed_json import from_json, to_json
from tl_trace.processes import child_commands
from tl_trace.processes.output_files import Destination


@dataclass(frozen=True)
class RunSettings:
    folder: str  # see run_folder.py
    missed: str  # where a process that cannot use that folder leaves its id
    destination: Destination  # without its earlier files, which may be too many for a variable
    last_change_ns: int  # of those files
    flags: dict  # the options, as they were given
    paused: bool
    first: str  # the `identity` of the process that reports

    @property
    def options(self) -> Options:
        return Options.parse(**self.flags)

    @staticmethod
    def inherited() -> "RunSettings | None":
        text = os.environ.get(child_commands.VARIABLE)
        return from_json(RunSettings, json.loads(text), child_commands.VARIABLE) if text else None

    def pass_on(self) -> None:
        child_commands.pass_on(json.dumps(self, default=to_json))
