"""`tl-trace run`: runs a script as `python` would, with the kernels of all its processes traced."""

import argparse
import os
import sys
from dataclasses import replace

from tl_trace.cli import script_runner
from tl_trace.data.options import CHOICES, Options
from tl_trace.data.process import launcher_rank
from tl_trace.errors import OptionError, TraceError
from tl_trace.patches.import_hook import after_import
from tl_trace.processes import lifetime
from tl_trace.processes.child_commands import identity
from tl_trace.processes.final_report import RunReport
from tl_trace.processes.followed_process import FollowedProcess
from tl_trace.processes.messages import say
from tl_trace.processes.output_files import Destination
from tl_trace.processes.run_folder import RunFolder
from tl_trace.processes.settings import RunSettings


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (script.py | -m module) [args]"
    parser.add_argument("-o", "--output", metavar="FILE", help="default: the script's name, with .tltrace")
    parser.add_argument("--detail", choices=CHOICES["detail"], help="which ranges to record; default: auto")
    parser.add_argument("--mode", choices=CHOICES["mode"], help="every span, or totals; default: timeline")
    parser.add_argument("--buffer", choices=CHOICES["buffer"], help="where records go first; default: global")
    parser.add_argument("--kernels", metavar="GLOBS", help="on name or file:line, such as 'gemm*,ops.py:40'")
    parser.add_argument("--launches", metavar="SLICES", help="of each kernel, such as 0,10:20")
    parser.add_argument("--blocks", metavar="SLICES", help="of each launch, such as ::8")
    parser.add_argument("--memory", metavar="SIZE", help=f"cap on device memory; default: {Options.memory >> 20}MiB")
    parser.add_argument("--host", action="store_true", help="also record the timeline of all kernels and copies")
    parser.add_argument("--no-samples", dest="samples", action="store_false", help="take no hardware samples")
    parser.add_argument(
        "--hang-after", metavar="TIME", help="show where a kernel that runs this long is stuck, and exit"
    )
    parser.add_argument("--paused", action="store_true", help="record nothing until `tl-trace record` asks")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")


def run(args: argparse.Namespace) -> int:
    flags = {name: getattr(args, name) for name in vars(Options())}
    Options.parse(**flags)
    words = [*(args.module or ()), *args.script]
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        raise OptionError("run needs a script or a module: tl-trace run script.py")
    if args.paused and args.output:
        raise OptionError("a paused run saves nothing; give -o to `tl-trace record`")
    script = script_runner.Script(words, is_module=args.module is not None)
    if (earlier := RunSettings.inherited()) and earlier.first == identity():
        say("the program has started `run` again by exec; the first run goes on, with its own output and options")
        return _status(script.run())
    name = args.output or f"{script.name}.tltrace"
    destination = Destination.nowhere() if args.paused else Destination.of(name, launcher_rank())
    folder, report, refusals = RunFolder.create(), RunReport(), list[TraceError]()
    folder.write("destination", destination)
    missed, passed_on = folder.make_room_for_missed(), replace(destination, earlier=())
    settings = RunSettings(
        str(folder.path), missed, passed_on, destination.last_change_ns, flags, args.paused, identity()
    )
    lifetime.follow(FollowedProcess(settings, destination, folder, lambda first: None if refusals else report(first)))

    def start() -> None:
        try:
            lifetime.start_recording()
        except TraceError as error:
            refusals.append(error)
            sys.exit()  # ends the script, with no traceback

    if args.paused:
        say(f"paused; to record, run: tl-trace record {os.getpid()} --seconds 5 -o {name}")
    after_import("tilelang", start)  # by the script itself, so that what it sets up before that still holds
    try:
        code = script.run()
    finally:
        lifetime.end()
    if refusals:
        raise refusals[0]
    return _status(code) or report.exit_code


def _status(code: int) -> int:
    if code == script_runner.INTERRUPTED:  # Python then dies of SIGINT, which tells a shell to stop too
        sys.excepthook = lambda *_: None  # its traceback has been printed
        raise KeyboardInterrupt
    return code
