"""What changed, and where."""

import json
from dataclasses import replace

import pytest

from tests.regression.runs import (
    in_stats_mode,
    run,
    said,
    serial,
    with_drops,
    with_extra_kernel,
    with_kernel,
    with_sites,
)
from tests.synthetic import Writer, build
from tl_trace import compare
from tl_trace.api.trace import Trace
from tl_trace.data.model import Site


def ranges(changes):
    return {range_.title: range_ for range_ in changes.kernels[0].ranges}


@pytest.mark.parametrize("mode", [lambda trace: trace, in_stats_mode], ids=["timeline", "stats"])
def test_a_slower_range_is_told_from_one_that_waits_for_it(mode):
    changes = compare(mode(run(1)), mode(run(2, mma=10500)))
    kernel, wait = changes.kernels[0], ranges(changes)["producer / wait for room in As"]
    assert kernel.cause is kernel.ranges[0]
    assert (kernel.cause.title, kernel.cause.status, kernel.cause.source) == ("consumer / mma", "slower", "gemm.py:10")
    assert kernel.cause.change_ns.low < 16 * 500 / 2 < kernel.cause.change_ns.high
    assert (wait.status, wait.follows) == ("waits longer", "consumer / mma")
    assert ranges(changes)["producer / copy A → As"].status == "same"


def test_slower_loads_show_as_the_wait_for_their_data():
    changes = compare(run(1, load=20000), run(2, load=23000))
    assert (changes.kernels[0].cause.title, changes.kernels[0].cause.status) == (
        "consumer / wait for As",
        "waits longer",
    )
    assert ranges(changes)["producer / wait for room in As"].follows == "consumer / wait for As"


def test_a_change_that_a_producers_slack_takes_up_is_not_the_cause():
    def side(copy, data, issue, done):
        sites = [Site("producer", "copy", op="load"), Site("producer", "room", "wait", "space")]
        sites += [Site("consumer", "data", "wait", "data", waits_for=("producer",))]
        sites += [Site("consumer", kind, kind, "mma", file="k.py", line=3) for kind in ("range", "wait")]
        life = data + issue + done
        spans = [[(0, 0, copy), (1, copy, life - copy)], [(2, 0, data), (3, data, issue), (4, data + issue, done)]]
        roles = list(enumerate(["producer", "consumer"]))
        return Trace(build(sites, [Writer(n, 0, role, life, spans[at], at) for n in range(6) for at, role in roles]))

    changes = compare(side(40_000, 30_000, 30_000, 90_000), side(10_000, 20_000, 50_000, 70_000))
    assert changes.kernels[0].cause.title == "consumer / data" and ranges(changes)["producer / copy"].harmless


def test_a_gain_is_placed_too():
    changes = compare(run(1), run(2, mma=9000))
    assert (changes.verdict, changes.kernels[0].status, changes.kernels[0].cause.status) == ("pass", "faster", "faster")
    assert ranges(changes)["producer / wait for room in As"].status == "waits less"


@pytest.mark.parametrize("hidden_in", ["load", "(no range)"])
def test_waits_without_ranges_are_not_blamed(hidden_in):
    def markers_only(mma, load):
        sites = [Site("producer", "load", includes_waits=hidden_in == "load"), Site("consumer", "mma")]
        roles = [("producer", 0, load if hidden_in == "load" else 100), ("consumer", 1, mma)]
        writers = [Writer(n, 0, role, load, [(site, 0, c)], site) for n in range(6) for role, site, c in roles]
        return Trace(build(sites, writers))

    changes = compare(markers_only(90_000, 100_000), markers_only(95_000, 105_100))
    assert changes.kernels[0].cause.name == "mma"
    assert ranges(changes)[f"producer / {hidden_in}"].status == "waits longer"


def test_a_parent_is_not_blamed_for_its_child():
    changes = compare(serial({"loop": 90_000, "loop/exp": 40_000}), serial({"loop": 100_000, "loop/exp": 50_000}))
    assert changes.kernels[0].cause.path == ("loop", "exp")
    assert changes.kernels[0].cause.change_ns.value == pytest.approx(5000)
    assert ranges(changes)["all / loop"].status == "same"


def test_one_name_under_two_parents_is_two_ranges():
    base = {"a": 50_000, "a/x": 10_000, "b": 50_000, "b/x": 10_000}
    changes = compare(serial(base), serial(base | {"b": 60_000, "b/x": 20_000}))
    assert [ranges(changes)[f"all / {parent} / x"].status for parent in "ab"] == ["same", "slower"]


def test_added_and_removed_ranges_are_listed_by_size():
    changes = compare(serial({"a": 80_000, "old": 4000, "b": 9000}), serial({"a": 74_000, "new": 20_000, "b": 9000}))
    listed = [(range_.name, range_.status, range_.change_ns.value) for range_ in changes.kernels[0].ranges]
    assert listed[:3] == [("new", "added", 10_000), ("a", "faster", -3000), ("old", "removed", -2000)]


@pytest.mark.parametrize("new", [{"renamed": 80_000}, {"a": 80_000, "a/marked": 70_000}])
def test_a_new_name_for_old_time_is_not_blamed(new):
    changes = compare(serial({"a": 80_000, "b": 20_000}), serial(new | {"b": 25_000}))
    assert changes.kernels[0].cause.name == "b"


def test_new_work_is_blamed():
    assert compare(serial({"a": 80_000}), serial({"a": 80_000, "b": 5000})).kernels[0].cause.status == "added"


def test_moved_lines_labels_and_folders_do_not_matter():
    moved = with_kernel(run(2), label="main_kernel@77#2", line=77, file="/elsewhere/gemm.py")
    changes = compare(run(1), with_sites(moved, lambda site: replace(site, line=site.line + 70)))
    assert changes.verdict == "pass"
    assert {range_.status for range_ in changes.kernels[0].ranges} == {"same"}


def test_kernels_of_one_name_are_told_apart_in_any_order():
    def both(first, second):
        trace = with_kernel(serial({"a": 50_000}, launches=12), **first)
        return with_extra_kernel(trace, function="gemm.main", **second)

    for one, other in [({"signature": "f16[8]"}, {"signature": "f16[16]"}), ({"threads": 128}, {"threads": 256})]:
        one, other = one | {"untraced_ns": (1e4,) * 9}, other | {"untraced_ns": (5e4,) * 9}
        assert [kernel.status for kernel in compare(both(one, other), both(other, one)).kernels] == ["same", "same"]


def test_another_tiling_compares_parts_of_the_kernels_time():
    base, new = serial({"a": 60_000, "b": 20_000}), serial({"a": 30_000, "b": 20_000}, blocks=2)
    new = Trace(replace(new.data, launches=new.data.launches.replace(duration_ns=[50_000] * 6)))
    changes = compare(base, new)
    assert (ranges(changes)["all / a"].status, ranges(changes)["all / b"].change_ns.value) == ("same", 10_000)
    assert "The grid went from 1 to 2" in said(changes)


def test_no_range_is_blamed_for_time_outside_the_blocks():
    changes = compare(run(1), run(2, untraced_factor=1.1))
    assert (changes.verdict, changes.kernels[0].cause) == ("regression", None)
    assert "no range clearly accounts for the change" in said(changes)


def test_no_range_is_blamed_for_a_change_that_tracing_hides():
    base = serial({"mma": 80_000, "store": 20_000})
    base = with_kernel(base, untraced_ns=tuple(base.data.launches["duration_ns"] * 0.9))
    slower = tuple(ns * 1.1 for ns in base.data.kernels[0].untraced_ns)
    hidden, shown = (
        compare(base, with_kernel(serial({"mma": mma, "store": 29_000}), untraced_ns=slower))
        for mma in (70_000, 80_000)
    )
    assert (hidden.verdict, hidden.kernels[0].cause) == ("regression", None)
    assert "tracing hides it" in said(hidden)
    assert shown.kernels[0].cause.name == "store" and "tracing hides it" not in said(shown)


def test_single_launches_show_their_changes_but_no_interval():
    changes = compare(run(1, launches=1, noise=0), run(2, launches=1, noise=0, mma=11000))
    assert "consumer / mma 80.0 µs 88.0 µs +8.00 µs +9.6% unsure" in said(changes) and "±" not in said(changes)
    assert json.loads(changes.render("json"))["kernels"][0]["change_ns"] == {"value": 8000, "margin": None}


def test_dropped_records_skew_no_range_and_are_stated():
    changes = compare(run(1), with_drops(run(2, launches=12), range(6)))
    assert {range_.status for range_ in changes.kernels[0].ranges} == {"same"}
    assert changes.kernels[0].new_dropped == 6 * 4 * 7
    for format in ("text", "markdown"):
        assert "dropped 168 records; its ranges leave out 6 launches" in said(changes, format)


def test_without_a_whole_launch_ranges_are_withheld():
    changes = compare(run(1), with_drops(run(2, mma=11000), range(8)))
    assert (changes.verdict, changes.kernels[0].ranges) == ("regression", ())
    assert "no launch has whole records" in said(changes)
