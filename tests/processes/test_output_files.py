"""Which file each process gets, and what becomes of earlier runs'."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.synthetic import pipeline
from tl_trace import cli
from tl_trace.data.model import Run, TraceData
from tl_trace.data.process import Process, Rank, find_rank, launcher_rank
from tl_trace.processes.output_files import Destination, OutputFile
from tl_trace.processes.run_folder import RunFolder
from tl_trace.storage import trace_file
from tl_trace.storage.run_files import files_of, files_of_all


@pytest.fixture(autouse=True)
def in_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(destination, is_worker=False, rank=None, keep=False, file=None):
    file = file or OutputFile(destination, is_worker)
    process = Process(destination.run_id, destination.name, is_worker=is_worker)
    assert file.save(pipeline(blocks=1, iterations=1, run=Run(process=process)), rank or destination.rank)
    if not keep:
        file.release()
    return file


def names():
    return sorted(name.removesuffix(".tltrace") for name in os.listdir())


def rank(number, size=None, source="RANK"):
    return Rank(number, size, source)


@pytest.mark.parametrize(
    "environment, expected",
    [
        ({}, None),
        ({"RANK": "high", "PMI_RANK": "2", "PMI_SIZE": "4"}, (2, 4)),
        ({"RANK": "9", "WORLD_SIZE": "16", "SLURM_PROCID": "1"}, (9, 16)),
        ({"OMPI_COMM_WORLD_RANK": "3", "SLURM_PROCID": "0", "SLURM_NTASKS": "2"}, (3, None)),
        ({"PMIX_RANK": "5"}, (5, None)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, (0, 8)),
        ({"SLURM_PROCID": "0", "SLURM_TASKS_PER_NODE": "1"}, None),
    ],
)
def test_the_rank_is_the_innermost_launchers(environment, expected):
    found = launcher_rank(environment)
    assert (found and (found.number, found.size)) == expected


def test_a_process_group_outranks_the_environment(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    group = SimpleNamespace(is_initialized=lambda: True, get_rank=lambda: 6, get_world_size=lambda: 8)
    monkeypatch.setitem(sys.modules, "torch.distributed", group)
    assert find_rank().number == 6


def test_commands_that_overlap_never_share_a_file_even_with_one_rank():
    saved(Destination.of("a.tltrace", rank(0)))
    destinations = [Destination.of("a.tltrace", rank(0)) for _ in range(6)]
    with ThreadPoolExecutor(6) as pool:
        files = list(pool.map(saved, destinations))
    assert names() == ["a.rank0", *(f"a.rank0.run{n}" for n in range(2, 7))]
    assert [trace_file.load_run(file.path).process.run_id for file in files] == [each.run_id for each in destinations]


def test_a_later_command_leaves_the_file_of_one_that_still_runs():
    running = saved(first := Destination.of("a.tltrace"), keep=True)
    saved(Destination.of("a.tltrace"))
    saved(first, file=running)
    assert names() == ["a", "a.run2"] and running.path.endswith("a.tltrace")


def test_workers_are_named_by_a_rank_of_their_own():
    node = Destination.of("a.tltrace", rank(0, 2, "SLURM_PROCID"))
    for own in (None, rank(1, 16), rank(1, 16)):
        saved(node, True, own)
    assert names() == ["a.rank0.worker1", "a.rank1", "a.rank1.worker1"]


def test_a_run_clears_away_only_its_own_earlier_files():
    earlier = Destination.of("a.tltrace")
    for is_worker, own in [(False, None), (True, None), (True, None), (True, None), (True, rank(4))]:
        saved(earlier, is_worker, own)
    os.rename("a.worker3.tltrace", "a.kept.tltrace")
    trace_file.save(pipeline(), "a.worker9.tltrace")
    saved(Destination.of("a.tltrace"), is_worker=True)
    assert names() == ["a.kept", "a.worker1", "a.worker9"]


def test_a_run_under_another_launcher_leaves_nothing_of_the_last():
    torchrun = Destination.of("a.tltrace")
    saved(torchrun), [saved(torchrun, True, rank(number, 3)) for number in range(3)]
    for number in range(2):
        saved(Destination.of("a.tltrace", rank(number, source="SLURM_PROCID")))
    assert names() == ["a.rank0", "a.rank1"]
    saved(Destination.of("a.tltrace"))
    assert names() == ["a"]


def test_a_file_keeps_its_mode_and_a_link_stays_a_link():
    saved(Destination.of("real.tltrace"))
    os.chmod("real.tltrace", 0o600)
    os.symlink("real.tltrace", "a.tltrace")
    saved(destination := Destination.of("a.tltrace"))
    assert os.path.islink("a.tltrace") and os.stat("real.tltrace").st_mode & 0o777 == 0o600
    assert trace_file.load_run("real.tltrace").process.run_id == destination.run_id


def test_a_smaller_job_clears_away_the_ranks_that_it_lacks():
    for size in (4, 2):
        for number in range(size):
            saved(Destination.of("a.tltrace", rank(number, size)))
    assert names() == ["a.rank0", "a.rank1"]


def test_an_empty_trace_costs_no_workers_file_and_replaces_an_empty_one():
    saved(Destination.of("a.tltrace"), is_worker=True)
    for name, expected in [("a", False), ("b", True), ("b", True)]:
        file = OutputFile(Destination.of(f"{name}.tltrace"), False)
        assert file.save(TraceData(Run()), None) == expected
        file.release()
    assert names() == ["a.worker1", "b"]


def test_the_name_given_to_run_stands_for_its_workers_files():
    one, other = Destination.of("a.tltrace"), Destination.of("a.tltrace")
    for destination, is_worker in [(one, True), (other, True), (one, True)]:
        saved(destination, is_worker)
    workers = [f"a.worker{number}.tltrace" for number in (1, 2, 3)]
    assert files_of("a.tltrace") == workers and files_of(workers[0]) == workers[:1]
    saved(one)
    assert files_of("a.tltrace") == files_of_all(["a.tltrace"]) == ["a.tltrace", workers[0], workers[2]]
    assert sorted(files_of_all(["a.tltrace", *workers])) == ["a.tltrace", *workers]
    assert files_of("absent.tltrace") == ["absent.tltrace"]


@pytest.mark.parametrize(
    "words, message",
    [([str(2**22 + 1)], "no process"), (["{self}"], "not under tl-trace"), (["{self}", "--seconds=0"], "positive")],
)
def test_record_refuses_mistakes(capsys, words, message):
    assert cli.main(["record", *(word.format(self=os.getpid()) for word in words)]) == 2
    assert message in capsys.readouterr().err


def test_only_a_folder_that_is_private_to_this_user_is_used(monkeypatch, capsys):
    folder = RunFolder.create()
    try:
        assert folder.path.stat().st_mode & 0o777 == 0o700
        monkeypatch.setattr(os, "getuid", lambda: folder.path.stat().st_uid + 1)
        assert cli.main(["record", str(os.getpid())]) == 2 and "not private" in capsys.readouterr().err
    finally:
        folder.leave()
        folder.close()
    assert not folder.path.exists()
