"""`tl-trace run`, and what must hold from one process to the next."""

import pytest

import tl_trace
from tests.kernels import rows
from tests.scripts import ROOT, python, tl_trace_command
from tests.synthetic import pipeline

KERNEL = """\
import sys, torch, tilelang, tilelang.language as T

@T.prim_func
def main(Out: T.Tensor((2,), "int32")):
    with T.Kernel(2, threads=1) as block:
        Out[block] += 1

out = torch.zeros(2, dtype=torch.int32)
tilelang.compile(main, target="c")(out)
print("result", out.tolist(), __name__, sys.argv[1:])
"""


def test_an_unedited_script_and_todays_lines_from_a_warm_cache(tmp_path):
    cached = set()

    def run(script):
        (tmp_path / "job.py").write_text(script)
        done = tl_trace_command(
            tmp_path, "run", "job.py", "-o", "--detail=x", TILELANG_CACHE_DIR=str(tmp_path / "cache")
        )
        assert "result [1, 1] __main__ ['-o', '--detail=x']" in done.stdout, done.stderr
        assert "store Out" in done.stdout and "building the traced twin of main" in done.stderr
        built = {(path, path.stat().st_mtime_ns) for path in (tmp_path / "cache").rglob("*.so")} - cached
        cached.update(built)
        return done.returncode, len(built), {row["line"] for row in rows(tl_trace.load(tmp_path / "job.tltrace"))}

    code, builds, lines = run(KERNEL)
    assert (code, lines) == (0, {6}) and builds >= 2
    assert run(KERNEL + "raise KeyboardInterrupt") == (-2, 0, {6})
    assert run("\n\n" + KERNEL + "1 / 0") == (1, builds - 1, {8})


@pytest.mark.parametrize("words", [["job.py"], ["-m", "job"]])
def test_exit_codes_and_a_script_with_no_kernel(tmp_path, words):
    (tmp_path / "job.py").write_text("import sys\nif __name__ == '__main__': sys.exit(int(sys.argv[1]))")
    done = tl_trace_command(tmp_path, "run", "-o", "out/a.tltrace", *words, "7")
    assert done.returncode == 7 and "never imported TileLang" in done.stdout
    assert tl_trace.load(tmp_path / "out/a.tltrace").spans.num_rows == 0


@pytest.mark.parametrize("words", [["job/__main__.py"], ["-m", "job"], ["job"]])
def test_a_pool_finishes_its_work_after_the_script_has_ended(tmp_path, words):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/__main__.py").write_text(
        "import concurrent.futures, sys, time\n"
        "def task(): print(sys.argv, sys.orig_argv, sys.path[0], flush=True)\n"
        "pool = concurrent.futures.ProcessPoolExecutor(1)\n"
        "pool.map(time.sleep, [0.1] * 3), pool.submit(task)\n"
    )
    alone = python(tmp_path, *words).stdout
    assert alone and tl_trace_command(tmp_path, "run", *words).stdout.startswith(alone)


def test_a_traceback_is_the_scripts_own(tmp_path):
    (tmp_path / "job.py").write_text("raise ValueError('mine')")
    assert tl_trace_command(tmp_path, "run", "job.py").stderr.startswith(python(tmp_path, "job.py").stderr)


@pytest.mark.parametrize(
    "words, message",
    [
        ([], "needs a script"),
        (["absent.py"], "no script"),
        (["-m", "absent"], "no module"),
        (["-o", "job.py", "job.py"], "ends in .tltrace"),
        (["-o", "job.py/a.tltrace", "job.py"], "cannot write"),
        (["--paused", "-o", "a.tltrace", "job.py"], "give -o to `tl-trace record`"),
        (["--hang-after", "soon", "job.py"], "such as 10s"),
    ],
)
def test_mistakes_stop_it_before_the_script_runs(tmp_path, words, message):
    (tmp_path / "job.py").write_text("print('ran')")
    done = tl_trace_command(tmp_path, "run", *words)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1) and message in done.stderr


def test_an_option_that_cannot_be_met_leaves_the_last_trace(tmp_path):
    (tmp_path / "job.py").write_text(KERNEL)
    (tmp_path / "job.tltrace").write_text("the last one")
    done = tl_trace_command(tmp_path, "run", "--host", "job.py", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 2 and "there is no GPU" in done.stderr and "Traceback" not in done.stderr
    assert "result" not in done.stdout and (tmp_path / "job.tltrace").read_text() == "the last one"


@pytest.mark.parametrize("script, code", [("import absent", 1), ("pass", 2)])
def test_a_script_that_records_nothing_leaves_the_last_trace(tmp_path, script, code):
    (tmp_path / "job.py").write_text(script)
    tl_trace.Trace(pipeline()).save(tmp_path / "job.tltrace")
    done = tl_trace_command(tmp_path, "run", "job.py")
    assert done.returncode == code and "EARLIER run" in done.stderr and "saved" not in done.stderr
    assert tl_trace.load(tmp_path / "job.tltrace").spans.num_rows == 320


def test_on_a_tilelang_that_cannot_be_traced_the_program_runs_and_one_line_says_why(tmp_path):
    (tmp_path / "tilelang.py").write_text("__version__ = '0.1.5'")
    worker = "subprocess.run([sys.executable, '-c', 'import tilelang; print(2)'])"
    (tmp_path / "job.py").write_text(f"import subprocess, sys, tilelang\n{worker}")
    done = tl_trace_command(tmp_path, "run", "job.py")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (0, "2\n", 1)
    assert "cannot trace TileLang 0.1.5" in done.stderr and not list(tmp_path.glob("*.tltrace"))


def test_a_script_that_only_tunes_is_told_so(tmp_path):
    tune = (
        "from tilelang.autotuner import AutoTuner\n"
        "tuner = AutoTuner(lambda unused: main, [{'unused': 1}]).set_compile_args(target='c')\n"
        "tilelang.profiler.Profiler.do_bench = lambda *args, **kwargs: 1.0  # it needs a GPU\n"
        "tuner.set_profile_args(supply_prog=lambda _: [out], skip_check=True).run()\n"
    )
    (tmp_path / "job.py").write_text(KERNEL.partition("tilelang.compile")[0] + tune)
    done = tl_trace_command(tmp_path, "run", "job.py", TILELANG_AUTO_TUNING_DISABLE_CACHE="1")
    assert "only tuned" in done.stdout, done.stderr


def test_a_slow_kernel_is_shown_while_it_runs(tmp_path):
    (tmp_path / "job.py").write_text(
        "import torch, tilelang, tilelang.language as T\n"
        "@T.prim_func\n"
        "def main(Out: T.Tensor((1,), 'int32')):\n"
        "    with T.Kernel(1, threads=1):\n"
        "        for k in T.serial(4):\n"
        "            with T.trace('nap'):\n"
        "                Out[0] = T.call_extern('int32', 'sleep', T.cast(T.if_then_else(k == 2, 20, 0), 'uint32'))\n"
        "tilelang.compile(main, target='c')(torch.zeros(1, dtype=torch.int32))\n"
    )
    done = tl_trace_command(tmp_path, "run", "--hang-after", "300ms", "job.py", RANK="3")
    assert done.returncode == 124 and "nap" in done.stdout, done.stdout + done.stderr
    data = tl_trace.load(tmp_path / "job.rank3.tltrace").data
    assert [(data.sites[p.site].name, p.state, p.iteration) for p in data.positions] == [("nap", "inside", 2)]


def test_the_quick_start_and_a_script_that_traces_itself(tmp_path):
    done = tl_trace_command(tmp_path, "run", ROOT / "examples/quickstart.py")
    assert done.returncode == 0 and "multiply" in done.stdout, done.stderr
    assert rows(tl_trace.load(tmp_path / "quickstart.tltrace"), "multiply")


def test_importing_it_after_tilelang_finds_kernels_compiled_before(tmp_path):
    later = "kernel = tilelang.compile(main, target='c')\nimport tl_trace\nwith tl_trace.capture() as t: kernel(out)\n"
    (tmp_path / "job.py").write_text(KERNEL + later + "print('spans', t.spans.num_rows, hasattr(T, 'trace'))")
    assert "spans 2 True" in python(tmp_path, "job.py").stdout


def test_capture_may_be_what_first_imports_tilelang(tmp_path):
    done = python(tmp_path, "-c", "import tl_trace; tl_trace.capture; import tilelang.language as T; T.trace")
    assert done.returncode == 0, done.stderr


def test_importing_it_loads_neither_torch_nor_tilelang(tmp_path):
    code = "import sys, tl_trace; tl_trace.load, tl_trace.compare; print({'torch', 'tilelang'} & set(sys.modules))"
    assert python(tmp_path, "-c", code).stdout == "set()\n"
