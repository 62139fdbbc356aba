"""From samples that an H100 gave to roles, ranges, lines and reasons."""

import inspect
from collections import defaultdict
from dataclasses import replace

import pytest

from tests.sampling import known_stalls
from tests.sampling.recorded import KERNELS, SYMBOL, attributed, builds_of, recording, sampler_of, trace_of
from tl_trace.analysis.range_times import RoleTime
from tl_trace.analysis.sample_differences import disagreements, reason_change
from tl_trace.analysis.sample_shares import shares_of
from tl_trace.analysis.whole_launches import WholeLaunches
from tl_trace.api.trace import Trace
from tl_trace.data.model import DURATIONS, LAUNCHES, TOTALS, WRITERS, Columns, Kernel, Run, Twin, path_of
from tl_trace.data.notes.samples import BetweenWindows, Refused, SameMachineCode, TooLong, UnknownToCupti, Unreadable
from tl_trace.errors import TraceError
from tl_trace.passes import sass
from tl_trace.storage import trace_file


def shares(name, twin=True):
    return shares_of(trace_of(name, twin), 0)


def ranges(name, role):
    return {each.site.name: each for each in shares(name).role(role).ranges}


def line_of(name, text):
    lines, first = inspect.getsourcelines(KERNELS[name])
    (line,) = (first + at for at, each in enumerate(lines) if text in each)
    return line


@pytest.mark.parametrize("kernel", known_stalls.KERNELS, ids=lambda kernel: kernel.__name__)
def test_a_known_stall_is_on_its_line_with_its_reason(kernel):
    known_stalls.check(kernel, shares(kernel.__name__))


@pytest.mark.parametrize("name", KERNELS)
def test_no_sample_is_lost_or_made_up(name):
    assert trace_of(name).samples["count"].sum() == sum(count for *_, count in recording(name)[2])
    assert sum(role.total.share for role in shares(name).roles) == pytest.approx(1, abs=0.03)  # less idle warps'
    for role in shares(name).roles:
        assert role.outside.share + sum(each.own.share for each in role.ranges) == pytest.approx(1)
        assert role.outside.share + sum(each.total.share for each in role.ranges if not each.depth) == pytest.approx(1)


def test_each_role_has_the_samples_of_its_own_code():
    """The four schedulers are sampled in turn, and the producer's one warp shares its own with two others."""
    producer, consumer = map(shares("attention").role, ("producer", "consumer"))
    assert (producer.warps, consumer.warps) == (1, 8)
    assert producer.total.share == pytest.approx(1 / 4 / 3, rel=0.1)


def test_an_mma_is_charged_for_the_wait_that_a_clock_sees():
    found = ranges("attention", "consumer")
    for mma, wait in (("qk", "wait for gemm → scores"), ("pv", "wait for gemm → result")):
        assert found[mma].own.reason == found[wait].clocked.reason == "tensor_cores"
        assert found[wait].total.share < 0.01 and found[wait].clocked.share > 0.1


def test_the_mmas_of_a_second_gemm_are_not_on_the_first():
    """They do the same work, and ptxas's table has most of them on the first."""
    table = Trace(trace_of("attention")).samples.to_pylist()
    issued = {"qk": 0, "pv": 0}
    for row in table:
        if (row["instruction"], row["reason"]) == ("HGMMA", "issuing"):
            issued[row["name"]] += row["count"]
    assert 0.6 < issued["qk"] / issued["pv"] < 1.6


@pytest.mark.parametrize("name", ["gemm", "roles", "attention", "starved_consumer"])
def test_every_spin_is_in_a_wait(name):
    rows = [row for row in Trace(trace_of(name)).samples.to_pylist() if row["reason"] == "mbarrier"]
    in_waits = sum(row["count"] for row in rows if row["name"].startswith("wait"))
    assert in_waits > 0.97 * sum(row["count"] for row in rows) > 0


def test_the_statements_inside_a_range_have_shares_of_their_own():
    lines = {each.line: each.total for each in shares("attention").role("consumer").lines}
    exponentials, maximum = (lines[line_of("attention", text)] for text in ("scores[i, j] = T.exp2", "T.reduce_max"))
    assert exponentials.reason == "exponential_unit" and exponentials.share > 0.1
    assert maximum.part("shuffle") > 0.1 and not maximum.part("exponential_unit")


def test_stores_that_drain_at_the_exit_are_the_store_s():
    store = ranges("gemm", "consumer")["store"]
    assert store.total.reason == "global_memory"
    assert shares("gemm").role("producer").total.part("global_memory") < 0.05


def test_a_kernel_without_a_twin_has_generated_lines_and_instructions():
    found = shares("bank_conflicts", twin=False)
    hottest = max(found.generated, key=lambda each: each.total.share)
    assert hottest.text.startswith("value = tile[") and hottest.total.reason == "shared_memory"
    assert found.instructions[0][0] == "LDS" and found.instructions[0][1].share > 0.9
    assert (found.roles, found.on_lines) == ((), 0)


def test_line_directives_give_no_line_instead_of_a_wrong_one():
    (build,) = builds_of("bank_conflicts", twin=False)
    build = replace(build, source=lambda: recording("bank_conflicts")[0] + '\n#line 3 "kernel.py"\n')
    found = shares_of(attributed([Kernel("k", SYMBOL)], sampler_of(_=["bank_conflicts"]), [build]), 0)
    assert not found.generated and found.instructions[0][0] == "LDS"


def test_kernels_of_one_name_are_told_apart_by_their_cubins():
    names = ["exponentials", "dependent_loads", "spills"]
    builds = [build for at, name in enumerate(names) for build in builds_of(name, at, twin=False)]
    data = attributed([Kernel(name, SYMBOL) for name in names], sampler_of(_=names[:2]), builds)
    assert [shares_of(data, at).total.reason for at in (0, 1)] == ["exponential_unit", "global_memory"]
    assert shares_of(data, 2) is None and data.kernels[2].sampled is None


def test_kernels_of_the_same_machine_code_get_samples_only_as_candidates():
    builds = [*builds_of("spills", 0, twin=False), *builds_of("spills", 1, twin=False)]
    data = attributed([Kernel("a", SYMBOL), Kernel("b", SYMBOL)], sampler_of(_=["spills"]), builds)
    assert not len(data.samples)
    assert [kernel.notes for kernel in data.kernels] == [(SameMachineCode("b"),), (SameMachineCode("a"),)]
    kernels = [Kernel(name, SYMBOL, candidate=name) for name in "ab"]
    data = attributed(kernels, sampler_of(a=["spills"], b=["spills", "spills"]), builds)
    assert shares_of(data, 1).total.samples == 2 * shares_of(data, 0).total.samples


def test_a_build_that_has_samples_under_its_own_hash_leaves_those_of_its_crc_to_another():
    (early,), (late,) = builds_of("spills", 0, twin=False), builds_of("exponentials", 1, twin=False)
    builds = [replace(early, image=lambda: b"unseen spills"), replace(late, image=lambda: b"exponentials spills")]
    data = attributed([Kernel(name, SYMBOL) for name in "ab"], sampler_of(_=["spills", "exponentials"]), builds)
    assert [shares_of(data, at).total.reason for at in (0, 1)] == ["spills", "exponential_unit"]


@pytest.mark.parametrize("own, prefers, times", [("spills", True, 1), ("unseen", True, 2), ("spills", False, 3)])
def test_profile_takes_the_light_twin_s_samples_only_where_the_user_s_build_has_none(own, prefers, times):
    sampler, twice = sampler_of(_=["spills"]), sampler_of(_=["spills", "spills"]).readouts[""]
    sampler.prefers_own_builds, sampler.code["twin", SYMBOL] = prefers, recording("spills")[1]
    sampler.readouts[""]._functions["twin", SYMBOL] = twice._functions["spills", SYMBOL]
    stock, twin = builds_of("spills")
    data = attributed([Kernel("k", SYMBOL)], sampler, [replace(stock, image=own.encode), twin])
    assert data.samples["count"].sum() == times * shares("spills").total.samples


def test_machine_code_that_cannot_be_read_is_a_note(monkeypatch):
    def refuse(*_):
        raise TraceError("it is gone")

    (build,) = builds_of("spills", twin=False)
    monkeypatch.setattr(sass, "disassemble", refuse)
    for broken in (build, replace(build, image=refuse)):
        (sampler := sampler_of(_=["spills"])).code.clear()
        data = attributed([Kernel("k", SYMBOL)], sampler, [broken])
        assert data.kernels[0].notes == (Unreadable("it is gone"),) and not len(data.samples)


def test_a_refusal_is_a_note_of_the_run():
    (sampler := sampler_of())._refusals[0] = Refused("busy")
    data = attributed([Kernel("k", SYMBOL)], sampler, builds_of("spills", twin=False))
    assert (data.run.notes, data.run.sampling) == ((Refused("busy"),), None)
    assert Trace(data).samples.num_rows == 0


def test_samples_are_saved(tmp_path):
    Trace(trace_of("attention")).save(path := tmp_path / "a.tltrace")
    loaded = trace_file.load(path)
    assert shares_of(loaded, 0) == shares("attention") and loaded.run.sampling == trace_of("attention").run.sampling


def traced(shares, merged=()):
    """The recorded attention, with a twin whose consumer has these shares. It times the `merged` ranges as one."""
    data = trace_of("attention")
    sites, places = data.kernels[0].sampled_sites, defaultdict(list)
    names = [site.name if site.role == "consumer" else "" for site in sites]
    for number, place in enumerate(data.kernels[0].sampled.places):
        for site in (site for site in place.sites if site >= 0):
            inside = any(names[outer] in merged for outer in path_of(sites, site))
            places[names.index(merged[-1]) if inside else site].append(number)
    rows = [(at, shares[name]) for at, name in enumerate(names) if name in shares]
    data = replace(
        data,
        sites=tuple(replace(site, places=tuple(places[at])) for at, site in enumerate(sites)),
        launches=Columns(LAUNCHES, blocks=[1], traced_blocks=[1], duration_ns=[10**6]),
        writers=Columns(WRITERS, role=[1], cycles=[10**6], covered=[10**6], ns_per_cycle=[1]),
        stats=Columns(TOTALS, site=[at for at, _ in rows], count=[1] * len(rows), cycles=[1e6 * s for _, s in rows]),
    )
    found = disagreements(shares_of(data, 0).role("consumer"), RoleTime(WholeLaunches(data), 0, "consumer"))
    return [each.site.name for each in found]


def clocked():
    return {name: each.clocked.share for name, each in ranges("attention", "consumer").items()}


def test_a_twin_disagrees_only_beyond_the_errors():
    own = clocked()
    assert traced(own | {"softmax": own["softmax"] + 0.04}) == []
    assert traced(own | {"softmax": own["softmax"] + 0.09}) == ["softmax"]


def test_a_range_that_a_twin_merged_is_compared_with_the_samples_of_all_its_code():
    own = clocked()
    both = {"softmax": own["qk"] + own["softmax"], "qk": 0, "wait for gemm → result": own["wait for gemm → result"]}
    apart = {name: share for name, share in own.items() if "gemm" not in name and "K_shared" not in name}
    assert traced(apart | both, merged=["qk", "softmax"]) == []
    assert traced(apart | both | {"softmax": own["softmax"]}, merged=["qk", "softmax"]) == ["softmax"]


@pytest.mark.parametrize("twin, compared", [("detailed", True), ("gentle", False)])
def test_a_trace_whose_sites_have_no_places_is_compared_only_where_its_twin_has_every_range(twin, compared):
    data = trace_of("attention")
    kernel = replace(data.kernels[0], twins=(Twin("detailed", "auto"), Twin(twin, "auto")))
    sites = kernel.sampled_sites
    later = (replace(site, twin=1, parent=site.parent + len(sites) * (site.parent >= 0)) for site in sites)
    role = shares_of(replace(data, kernels=(kernel,), sites=(*sites, *later)), 0).role("consumer")
    found = [each.clocked.share for each in role.in_twins.values() if each.site.twin and each.site.name == "softmax"]
    assert found == [pytest.approx(clocked()["softmax"])] * compared


def test_counts_that_may_have_wrapped_are_not_shown():
    (sampler := sampler_of(_=["spills"])).readouts[""].longest = 3600
    run = Run(sm_count=132)
    for minutes, notes in ((5, ()), (30, (TooLong(),))):
        durations = Columns(DURATIONS, count=[1], total_ns=[minutes * 60 * 10**9])
        builds = builds_of("spills", twin=False)
        data = attributed([Kernel("k", SYMBOL)], sampler, builds, run=run, durations=durations)
        assert data.kernels[0].notes == notes and bool(len(data.samples)) != bool(notes)


def test_a_kernel_that_must_have_been_sampled_and_was_not_is_told():
    for ns, gaps, notes in (
        (10**4, False, ()),
        (10**8, False, (UnknownToCupti(),)),
        (10**8, True, (BetweenWindows(),)),
    ):
        (sampler := sampler_of(_=["spills"])).has_gaps = gaps
        kernel, durations = Kernel("k", SYMBOL, timing_twin=0), Columns(DURATIONS, count=[1], total_ns=[ns])
        data = attributed([kernel], sampler, builds_of("gemm", twin=False), durations=durations)
        assert data.kernels[0].notes == notes


def test_a_new_main_reason_is_told():
    loads, conflicts = shares("dependent_loads").total, shares("bank_conflicts").total
    assert str(reason_change(loads, conflicts)).startswith("is now waiting for shared memory")
    assert reason_change(loads, loads) is reason_change(None, loads) is reason_change(loads, None) is None
    assert reason_change(replace(loads, samples=5), conflicts) is None
    even = (("issuing", 0.51), ("barrier", 0.49)), (("barrier", 0.52), ("issuing", 0.48))
    assert reason_change(*(replace(loads, reasons=reasons) for reasons in even)) is None


def test_the_waits_of_an_unrolled_producer_are_told_apart():
    """ptxas's table has nearly all of both on the second. A twin's clock gave 33% and 60%, on an H200."""
    found = ranges("attention", "producer")
    assert found["wait for room in K_shared"].total.share == pytest.approx(0.33, abs=0.08)
    assert found["wait for room in V_shared"].total.share == pytest.approx(0.60, abs=0.1)
