"""`run` follows a program's processes. Each worker launches a number of times that no other does."""

import os
import sys
import tempfile
from pathlib import Path

import pytest

import tl_trace
from tests.processes.programs import line_with, started
from tests.scripts import python, tl_trace_command
from tl_trace.storage.run_files import files_of

WORK = """\
import functools, torch, tilelang, tilelang.language as T

@T.prim_func
def bump(X: T.Tensor((4,), "float32")):
    with T.Kernel(4, threads=1) as block:
        X[block] += 1

kernel = functools.cache(lambda: tilelang.compile(bump, target="c"))

def launch(times):
    for _ in range(times):
        kernel()(torch.zeros(4))
"""

ENDINGS = """\
import atexit, concurrent.futures, ctypes, glob, multiprocessing, os, signal, threading, time
from work import launch
import tl_trace.processes.saved_session
from tl_trace.recording.traced_function import TracedFunction

def saved():
    return any(tl_trace.load(path).data.run.process.pid == os.getpid() for path in glob.glob("*.tltrace"))

def in_c(number):
    threading.Timer(0.1, os.kill, (os.getpid(), number)).start()
    c, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
    c.pthread_mutex_lock(mutex), c.pthread_mutex_lock(mutex)

def kill_once_saved():
    for _ in range(150):
        time.sleep(0.1)
        if saved():
            break
    os.kill(os.getpid(), signal.SIGKILL)

def handled_in_c():
    signal.signal(signal.SIGTERM, print)
    threading.Thread(target=kill_once_saved).start()
    in_c(signal.SIGTERM)

def long_run():
    tl_trace.processes.saved_session.SAVE_SECONDS = 0
    kill_once_saved()

def in_a_launch():
    def signalled(*args):
        os.kill(os.getpid(), signal.SIGTERM)
        return choose(*args)

    choose, TracedFunction.choose = TracedFunction.choose, signalled
    launch(1)
    open("went on", "w")

def worker(times, ending):
    launch(times)
    ending()

def loader():
    assert threading.active_count() == 1

launch(1)
fork, codes = multiprocessing.get_context("fork"), []
for times, ending in [
    (0, loader),
    (10, lambda: None),
    (11, lambda: os._exit(3)),
    (12, lambda: in_c(signal.SIGTERM)),
    (13, handled_in_c),
    (14, long_run),
    (15, lambda: os.kill(os.getpid(), signal.SIGKILL)),
    (18, in_a_launch),
]:
    (process := fork.Process(target=worker, args=(times, ending))).start()
    process.join()
    codes.append(process.exitcode)
print("codes", codes)
with fork.Pool(1) as pool:
    pool.apply(launch, (16,))
concurrent.futures.ProcessPoolExecutor(1, fork).submit(launch, 17)
concurrent.futures.ThreadPoolExecutor(1).submit(lambda: (time.sleep(0.5), launch(2)))
atexit.register(launch, 4)
"""


def counts(path):
    return [tl_trace.load(each).data.kernels[0].launch_count for each in files_of(path)]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "work.py").write_text(WORK)
    return tmp_path


def test_forked_workers_are_saved_however_they_end(folder):
    (folder / "job.py").write_text(ENDINGS)
    done = tl_trace_command(folder, "run", "job.py")
    assert done.returncode == 0 and "codes [0, 0, 3, -15, -9, -9, -9, -15]" in done.stdout, done.stdout + done.stderr
    found = counts(folder / "job.tltrace")
    assert found.pop(6) in (18, 19) and not (folder / "went on").exists()  # the save may come before that launch
    assert found == [1 + 2 + 4, 10, 11, 12, 13, 14, 16, 17]
    assert len(list(folder.glob("*.tltrace"))) == 9 and "job.worker8.tltrace" in done.stdout
    assert done.stderr.count("was killed before it saved") == 1
    assert tl_trace.load(folder / "job.tltrace").data.run.process.workers == 9


def test_fresh_interpreters_are_followed_and_one_that_lives_on_is_asked_to_save(folder):
    (folder / "job.py").write_text(
        "import multiprocessing, subprocess, sys\n"
        "if __name__ == '__main__':\n"
        "    for times, method in enumerate(['spawn', 'forkserver'], 1):\n"
        "        code = f'import work; work.launch({times})'\n"
        "        (process := multiprocessing.get_context(method).Process(target=exec, args=(code,))).start()\n"
        "        process.join()\n"
        "    code = 'import work; work.launch(3); print(\"\\\\nready\", flush=True); import os; os.read(0, 1)'\n"
        "    kept = subprocess.Popen([sys.executable, '-c', code], stdin=subprocess.PIPE, stdout=subprocess.PIPE)\n"
        "    assert b'ready\\n' in kept.stdout\n"
    )
    done = tl_trace_command(folder, "run", "job.py")
    assert done.returncode == 0 and done.stderr.count("tl-trace: saved") == 3, done.stderr
    assert counts(folder / "job.tltrace") == [1, 2, 3] and not (folder / "job.tltrace").exists()


def test_a_workers_last_launches_count_and_one_that_cannot_save_is_told_of(folder):
    (folder / "job.py").write_text(
        "import os, resource, subprocess, sys, work\n"
        "late = 'import atexit; atexit.register(lambda: work.launch(5)); import work; work.launch(10)'\n"
        "subprocess.run([sys.executable, '-c', late])\n"
        "work.launch(1)\n"
        "if not os.fork():\n"
        "    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))\n"
        "    work.launch(2), os._exit(0)\n"
        "os.wait()\n"
    )
    done = tl_trace_command(folder, "run", "job.py")
    assert done.returncode == 2 and f"cannot write {folder}/job.tltrace: File too large" in done.stderr, done.stderr
    assert counts(folder / "job.tltrace") == [1, 15]


@pytest.mark.skipif(os.getuid() != 0, reason="only root can become another user")
def test_a_check_refuses_a_run_whose_worker_became_another_user(folder):
    (folder / "job.py").write_text(
        "import os, work\n"
        "work.kernel()\n"
        "for user in (0, 65534):\n"
        "    if not os.fork():\n"
        "        os.closerange(3, 1024), os.setuid(user), work.launch(20), os._exit(0)\n"
        "    os.wait()\n"
    )
    with tempfile.TemporaryDirectory() as shared:
        os.chmod(shared, 0o755)
        done = tl_trace_command(folder, "run", "job.py", TMPDIR=shared)
        assert done.returncode == 2 and done.stderr.count("is missing") == 1, done.stderr
        assert not list(Path(shared).glob("tl_trace*"))
    done = tl_trace_command(folder, "check", "job.tltrace", "job.tltrace")
    assert done.returncode == 2 and "2 workers, but 1 file" in done.stderr, done.stderr


def test_workers_that_ignore_the_environment_are_followed(folder):
    (folder / "job.py").write_text(
        "import multiprocessing, subprocess, sys\n"
        "if __name__ == '__main__' and sys.argv[1:]:\n"
        "    code = 'import sys; sys.path.append(\".\"); import work; work.launch(3)'\n"
        "    multiprocessing.get_context('spawn').Process(target=exec, args=(code,)).start()\n"
        "elif __name__ == '__main__':\n"
        "    subprocess.run([sys.executable, '-I', 'job.py', 'inner'])\n"
        "    subprocess.run(f'{sys.executable} -u -S -c pass', shell=True)\n"
    )
    done = tl_trace_command(folder, "run", "job.py")
    assert counts(folder / "job.tltrace") == [3] and done.stderr.count("is followed only if") == 1, done.stderr


def test_such_workers_start_as_they_would(tmp_path):
    show = "import sys; print(sys.argv, sys.path, sys.flags, sys.warnoptions, __name__, globals().get('__file__'))"
    show += "; print(type(__builtins__))"
    (tmp_path / "app").mkdir()
    for name in ("show.py", "app/__main__.py"):
        (tmp_path / name).write_text(show + "; exec(open('followed').read()); sys.exit(5)")
    (tmp_path / "followed").write_text("print('tl_trace' in sys.modules)")
    commands = [
        ["-I", "show.py", "-c", "a b"],
        ["-E", "show.py"],
        ["-SuW", "ignore", "--", "show.py"],
        ["-X", "utf8", "-Em", "show", "-I"],
        ["-Smshow"],
        ["-I", "app", "x"],
        ["-Ec", "import show", "x"],
        ["-WIgnore", "-c", "import show"],
        ["-I", "missing.py"],
    ]
    (tmp_path / "job.py").write_text(
        f"import subprocess\nfor words in {commands}:\n"
        f"    print(subprocess.run([{sys.executable!r}, *words]), flush=True)\n"
        "subprocess.run(['python', '-E', 'hello'], executable='echo')\n"
        "print(type(__builtins__))\n"
    )
    alone, followed = python(tmp_path, "job.py").stdout, tl_trace_command(tmp_path, "run", "job.py").stdout
    assert alone.count("returncode=5") == 8 and followed.startswith(alone.replace("\nFalse\n", "\nTrue\n"))


def test_workers_are_followed_whatever_becomes_of_pythonpath(folder):
    (folder / "job.py").write_text(
        "import multiprocessing, os, subprocess, sys\n"
        "if __name__ == '__main__':\n"
        "    show = [sys.executable, '-c', 'import sys; print(\"tl_trace\" in sys.modules, \"/own\" in sys.path)']\n"
        "    os.waitpid(os.posix_spawn(show[0], show, {'PYTHONPATH': '/own'}), 0)\n"
        "    os.waitpid(os.posix_spawnp(show[0], [show[0], '-E', *show[1:]], os.environ), 0)\n"
        "    for change in (lambda: os.environ.update(PYTHONPATH='/own'), os.environ.clear):\n"
        "        change()\n"
        "        (process := multiprocessing.get_context('spawn').Process(target=exec, args=(show[2],))).start()\n"
        "        process.join(), os.system(f\"{show[0]} -c '{show[2]}'\"), subprocess.run(show)\n"
        "    os.system('PYTHONPATH=. true'), os.system('PYTHONPATH=.:$PYTHONPATH true')\n"
    )
    alone, done = python(folder, "job.py").stdout, tl_trace_command(folder, "run", "job.py")
    assert alone.count("False ") == 8 and done.stdout.startswith(alone.replace("False ", "True "))
    assert done.stderr.count("`PYTHONPATH=` is followed only if") == 1


def test_the_workers_of_a_shell_script_are_followed(folder):
    """This needs tl_trace installed, for its .pth file."""
    (own := folder / "own").mkdir()
    (own / "sitecustomize.py").write_text("mine = True")
    show = (
        "import sys; print(sys.path, getattr(sys.modules.get('sitecustomize'), 'mine', 0), 'tl_trace' in sys.modules)"
    )
    (folder / "show.py").write_text(show)
    (folder / "launch.sh").write_text(
        f'python="{sys.executable}"\n'
        'PYTHONPATH=own:$PYTHONPATH "$python" show.py\n'
        "export PYTHONPATH=own\n"
        'for flag in -u -E -I; do "$python" $flag show.py; done\n'
        '[ -z "$TL_TRACE_RUN" ] || "$python" -c "import work; work.launch(3)"\n'
    )
    (folder / "job.py").write_text("import subprocess; subprocess.run(['sh', 'launch.sh'], check=True)")
    alone, done = python(folder, "job.py").stdout, tl_trace_command(folder, "run", "job.py")
    assert alone.count(" False\n") == 4 and done.stdout.startswith(alone.replace(" False\n", " True\n")), done.stderr
    assert counts(folder / "job.tltrace") == [3]


def test_the_functions_of_os_still_pickle_and_bind_to_nothing(tmp_path):
    (tmp_path / "job.py").write_text(
        "import os, pickle\n"
        "class Job: run = os.system\n"
        "functions = [each for each in vars(os).values() if callable(each) and getattr(each, '__wrapped__', 0)]\n"
        "print(len(functions), Job().run('exit 3') >> 8, pickle.loads(pickle.dumps(functions)) == functions)\n"
    )
    count, *rest = tl_trace_command(tmp_path, "run", "job.py").stdout.split()[:3]
    assert int(count) >= 10 and rest == ["3", "True"]


@pytest.mark.parametrize("command", ["[sys.executable, *sys.argv]", "sys.orig_argv[:-1]", "own_command[:-1]"])
def test_a_program_that_starts_itself_again_is_reported(folder, command):
    (folder / "job.py").write_text(
        "import os, sys\n"
        "if times := int(sys.argv.pop()):\n"
        "    import work; work.launch(times)\n"
        "if sys.argv[1:]:\n"
        "    own_command = open('/proc/self/cmdline').read().split('\\0')[:-1]\n"
        f"    os.execv(sys.executable, {command})\n"
    )
    done = tl_trace_command(folder, "run", "job.py", "5", "2", TMPDIR=str(folder))
    assert done.returncode == 0 and "bump" in done.stdout and done.stderr.count("saved ") == 2, done.stderr
    done = tl_trace_command(folder, "run", "job.py", "0", "0", TMPDIR=str(folder))
    assert done.returncode == 2 and "EARLIER run" in done.stderr
    assert counts(folder / "job.tltrace") == [2, 5] and not list(folder.glob("tl_trace-run*"))


def test_a_python_that_cannot_report_after_exec_is_no_missed_worker(folder):
    (folder / "job.py").write_text(
        "import os, sys, work\nwork.launch(2)\nos.execv(sys.executable, [sys.executable, '-S', '-c', 'pass'])\n"
    )
    done = tl_trace_command(folder, "run", "job.py", TMPDIR=str(folder))
    assert "prints no report" in done.stderr and "not traced" not in done.stderr
    assert done.returncode == 0 and counts(folder / "job.tltrace") == [2]


def test_the_workers_of_a_shell_that_the_program_became_replace_an_earlier_run(folder):
    (folder / "job.py").write_text("import os, sys; os.execvp('sh', ['sh', 'launch.sh', *sys.argv[1:]])")
    (folder / "launch.sh").write_text(f'for n; do "{sys.executable}" -c "import work; work.launch($n)"; done; true')
    for times in ["1", "2"], ["0", "3"]:
        done = tl_trace_command(folder, "run", "job.py", *times, TMPDIR=str(folder))
        assert done.stderr.count("nothing will report") == 1, done.stderr
        saved = [tl_trace.load(each).data for each in files_of(folder / "job.tltrace")]
        assert [data.run.process.workers for data in saved] == ([1, 2] if times[0] == "1" else [1])
    assert counts(folder / "job.tltrace") == [3]


def test_a_shell_that_the_program_became_can_be_recorded(folder):
    (folder / "job.py").write_text("import os; os.execvp('sh', ['sh', 'launch.sh'])")
    code = "import work; work.launch(1); print(); print('ready', flush=True); input(); work.launch(4)"
    (folder / "launch.sh").write_text(f'"{sys.executable}" -c "{code}"; true')
    with started(folder, "-m", "tl_trace", "run", "--paused", "job.py", TMPDIR=str(folder)) as job:
        line_with(job, "ready")
        with started(folder, "-m", "tl_trace", "record", job.pid, "--seconds", 100) as record:
            line_with(record, "tl-trace: recording")
            print(file=job.stdin)
            assert job.wait() == 0 and record.wait() == 0
    assert counts(folder / "window.tltrace") == [4]


@pytest.mark.parametrize("dated", [0, 10**6], ids=["now", "in the future"])
def test_workers_that_start_after_the_first_process_has_ended_replace_an_earlier_run(folder, dated):
    (folder / "job.py").write_text(
        "import os, subprocess, sys\n"
        "wait = f'while kill -0 {os.getpid()} && [ -d $TMPDIR/tl_trace-run-???????? ]; do sleep 0.1; done'\n"
        "each = [f'{sys.executable} -c \"import work; work.launch({times})\"' for times in sys.argv[1:]]\n"
        "subprocess.Popen('; '.join([wait, *each]), shell=True)\n"
    )
    tl_trace_command(folder, "run", "job.py", "1", TMPDIR=str(folder))  # which waits for all that hold its pipes
    for path in folder.glob("*.tltrace"):
        os.utime(path, (later := path.stat().st_mtime + dated, later))
    tl_trace_command(folder, "run", "job.py", "2", "3", TMPDIR=str(folder))
    assert counts(folder / "job.tltrace") == [2, 3] and len([*folder.glob("*.tltrace")]) == 2


def test_a_worker_that_starts_in_a_window_has_its_first_launch_in_it(folder):
    (folder / "job.py").write_text(
        "import os, work\n"
        "work.launch(1), print('\\nready', flush=True), input()\n"
        "if not os.fork():\n"
        "    work.launch(3), os._exit(0)\n"
        "os.wait()\n"
    )
    with started(folder, "-m", "tl_trace", "run", "--paused", "job.py") as job:
        line_with(job, "ready")
        with started(folder, "-m", "tl_trace", "record", job.pid, "--seconds", 100) as record:
            line_with(record, "tl-trace: recording")
            print(file=job.stdin)
            assert "bump" in record.stdout.read() and record.wait() == 0
    assert counts(folder / "window.tltrace") == [3]


def test_a_window_ends_when_its_program_is_killed(tmp_path):
    (tmp_path / "job.py").write_text("print('ready', flush=True), input()")
    with started(tmp_path, "-m", "tl_trace", "run", "--paused", "job.py") as job:
        line_with(job, "ready")
        with started(tmp_path, "-m", "tl_trace", "record", job.pid, "--seconds", 1000) as record:
            line_with(record, "tl-trace: recording")
            job.kill(), job.wait()
            assert record.wait(60) == 2


def test_torchrun_as_the_program(folder):
    (folder / "train.py").write_text("import os, work\nwork.launch(5 + int(os.environ['RANK']))")
    done = tl_trace_command(
        folder,
        "run",
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        "train.py",
    )
    assert done.returncode == 0 and "is the slowest" in done.stdout, done.stderr
    assert counts(folder / "train.tltrace") == [5, 6]
    ranks = [tl_trace.load(folder / f"train.rank{rank}.tltrace").data.run for rank in range(2)]
    assert [run.rank for run in ranks] == [0, 1]
    done = tl_trace_command(folder, "export", "train.tltrace", "-o", "train.json")
    assert done.stderr.count("Placed by the wall clock") == 2


def test_other_processes_import_nothing_heavy_and_keep_their_own_start_up(tmp_path):
    (own := tmp_path / "own").mkdir()
    (own / "sitecustomize.py").write_text("mine = True")
    unwanted = "{'numpy', 'tilelang', 'random'}"
    child = f"import sys, sitecustomize as s; print(s.mine, sys.path, {unwanted} & set(sys.modules))"
    (tmp_path / "job.py").write_text(
        "import subprocess, sys\n"
        f"subprocess.run([sys.executable, '-c', {child!r}], env={{'PYTHONPATH': {str(own)!r}}})\n"
        "subprocess.run([sys.executable, '-c', 'import sys; print(\"tl_trace\" in sys.modules)'], env={})\n"
    )
    alone, followed = python(tmp_path, "job.py").stdout, tl_trace_command(tmp_path, "run", "job.py").stdout
    assert alone.endswith("set()\nFalse\n") and followed.startswith(alone.replace("False", "True"))
