import html
import io
import json
import re
import subprocess
import sys
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import get_args, get_type_hints
from xml.etree import ElementTree

import numpy as np
import pytest
from markdown_it import MarkdownIt
from rich.cells import cell_len

from tests.analysis.shapes import analysis, as_json, as_stats, card, cut_short, phases, printed, with_kernel, work
from tests.synthetic import Writer, build, pipeline
from tl_trace import Trace
from tl_trace.analysis.ranks import Slowest
from tl_trace.analysis.trace_report import TraceReport
from tl_trace.api.report import FORMATS as ALL_FORMATS
from tl_trace.cli import main
from tl_trace.data.machine_code import Resources
from tl_trace.data.model import HOST, Columns, Kernel, Position, Run, Site, TraceData
from tl_trace.data.notes.note import Text as Saved
from tl_trace.data.options import Options
from tl_trace.errors import OptionError

FORMATS = [format for format in ALL_FORMATS if format != "html"]  # tests/page opens that one in a browser
NAMES = ["[bold]", "</script>", "=1+1", "a|b", "注意力", "*a*_b_`c`", ":smile:", "[a](b)", "&amp;", "a\\"]


def readable(page, format):
    """The words that a reader of the page sees."""
    if format == "json":
        return json.dumps(json.loads(page), ensure_ascii=False).replace("\\\\", "\\")
    if format == "svg":
        return "".join(ElementTree.fromstring(page).itertext()).replace("\xa0", " ")
    if format == "markdown":
        page = MarkdownIt("commonmark").enable("table").render(re.sub("(?s)```.*?```", "", page))
    return page if format == "text" else html.unescape(re.sub("<[^>]*>", "", page))


@pytest.mark.parametrize("format", FORMATS)
def test_names_stay_text(format):
    data = phases([(work(name, "mma"), 100) for name in NAMES])
    page = printed(with_kernel(data, label="<script>[red]"), format=format)
    assert [name for name in [*NAMES, "<script>[red]"] if name not in readable(page, format)] == []


@pytest.mark.parametrize("format", FORMATS)
def test_control_characters_are_spelled_out(format):
    odd = "a\x1b[2J\n\x00\u202e\ud800"
    data = with_kernel(
        phases([(work(odd, "mma", file=odd), 100)]), label=odd, notes=(Saved(odd),), source=((odd, 2, odd),)
    )
    for options in ({}, {"source": True, "range": odd, "block": 0}):
        page = printed(data, format=format, **options)
        assert page.replace("\n", "").replace("\xa0", "").isprintable()


@pytest.mark.parametrize("format", FORMATS)
def test_the_exact_number_of_drops_is_in_every_output(format):
    page = readable(printed(cut_short(pipeline(blocks=1), 0, 700, dropped=6173), format=format), format)
    assert ('"dropped": 12346' if format == "json" else "12,346 records dropped") in page


@pytest.mark.parametrize("format", ["svg"])
def test_pages_fetch_nothing(format):
    page = printed(pipeline(), format=format).replace('xmlns="http://www.w3.org/2000/svg"', "")
    assert "consumer" in page and not re.search("https?:|<script|<link|@import", page)


@pytest.mark.parametrize("width", [60, 80, 160])
def test_lines_fit_and_a_pipe_gets_no_colour(width):
    data = phases([(work("a long name " * 9, "mma"), 100), (work("注意力" * 30, "softmax"), 100)])
    report = printed(data, width=width)
    assert max(map(cell_len, report.splitlines())) == width and "\x1b" not in report
    assert report.count("50.0%") == 2


def test_a_stream_that_takes_only_ascii():
    out = io.TextIOWrapper(io.BytesIO(), "ascii")
    Trace(pipeline()).report(out)
    out.seek(0)
    assert "wait for As" in out.read()


def test_a_notebook_gets_one_output(monkeypatch):
    shown = []
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    monkeypatch.setattr("rich.jupyter.display", lambda segments, text: shown.append(text))
    Trace(pipeline()).report()
    assert len(shown) == 1 and "wait for As" in shown[0]


def test_the_header_says_what_tracing_did():
    changes = {
        "traced": Resources(170, 8, 1),
        "untraced": Resources(168, 0, 2),
        "notes": (Saved("Fell back to waits."),),
    }
    data = with_kernel(pipeline(launches=2), slowdown=0.004, launch_count=50, threads=384, **changes)
    facts = ["gemm.py:5", "H100", "grid 4", "384 threads", "2 blocks/SM", "2 of 50 launches", "+0.4%"]
    facts += ["170 registers (168 untraced)", "8 B spilled (0 untraced)", "(2 untraced)", "Fell back to waits."]
    assert [fact for fact in facts if fact not in printed(data)] == []


def program():
    kernels = [Kernel(name, roles=("main",), launch_count=count) for name, count in (("rare", 1), ("often", 100))]
    sites = [Site("main", f"in {kernel.label}", op="mma", kernel=index) for index, kernel in enumerate(kernels)]
    writers = [Writer(k, 0, "main", cycles, [(k, 0, cycles)], kernel=k) for k, cycles in enumerate((20_000, 2000))]
    return build(sites, writers, [*kernels, Kernel("odd", launch_count=3, untraced_reason="it has no IR")])


def test_kernels_are_ranked_by_their_time_over_all_launches():
    kernels = as_json(program(), top=1)["kernels"]
    assert [(k["label"], k["total_ns"], k["estimated"]) for k in kernels[:2]] == [
        ("often", 100_000, True),
        ("rare", 10_000, False),
    ]
    report = printed(program(), top=1)
    assert "~100 µs" in report and "in often" in report and "in rare" not in report
    assert "odd ran untraced: it has no IR" in report


@pytest.mark.parametrize("options", [{"kernels": "ra*"}, {"launch": 0}, {"range": "in rare"}])
def test_narrowing_to_one_kernel(options):
    report = printed(program(), **options)
    assert "in rare" in report and "in often" not in report


@pytest.mark.parametrize(
    "pattern",
    ["rare[0]", "gemm_*", "Ops.matmul", "matmul", "Ops", "ops.py", "ops.py:40", "/src/ops.py", "*/src/*.py:40"],
)
def test_a_pattern_selects_the_same_kernels_as_in_a_capture(pattern):
    data = with_kernel(program(), label="rare[0]", name="gemm_0", function="Ops.matmul", file="/src/ops.py", line=40)
    captured = [kernel.label for kernel in data.kernels if Options.parse(kernels=pattern).wants_kernel(kernel)]
    assert [kernel["label"] for kernel in as_json(data, kernels=pattern)["kernels"]] == captured == ["rare[0]"]


@pytest.mark.parametrize("format", FORMATS)
def test_an_empty_trace_says_why(format):
    page = readable(printed(TraceData(Run(notes=(Saved("No kernel matched 'x*'."),))), format=format), format)
    assert "No kernel matched 'x*'." in page and (format == "json" or "Nothing was recorded" in page)


def test_a_trace_of_untraced_kernels_gives_the_reasons():
    report = printed(TraceData(Run(), (Kernel("k", launch_count=1, untraced_reason="no room"),)))
    assert "No kernel could be traced" in report and "k ran untraced: no room" in report


def test_a_kernel_without_ranges_still_has_its_blocks_timed():
    data = build([], [Writer(0, 0, "main", 4000, [])], [Kernel("k", roles=("main",))], card(1))
    assert analysis(data)["verdict"]["limit"] == "undecided" and "2.00 µs" in printed(data)


def test_the_hosts_timeline_splits_into_kernels_copies_and_gaps():
    kinds = ["kernel", "kernel", "memcpy", "memset"]
    columns = {"start_ns": [0, 50, 100, 900], "duration_ns": [100, 100, 200, 100], "stream": [0] * 4}
    data = replace(pipeline(), host=Columns(HOST, name=["a", "a", "HtoD", "set"], kind=kinds, **columns))
    host = as_json(data)["host"]
    assert [host[f"{part}_ns"] for part in ("duration", "kernel", "copy", "idle")] == [1000, 150, 250, 600]
    assert re.search(r"idle +600 ns +60\.0%", printed(data)) and "HtoD" in printed(data)


def test_a_hang_groups_blocks_and_names_the_cycle():
    positions = (
        Position(0, 0, "producer", 0, 0, "inside", 2, (0, 1, 2, 5)),
        Position(0, 0, "producer", 0, -1, "finished", None, (3, 4)),
        Position(0, 0, "consumer", 4, 2, "inside", 1, (0, 1, 2, 3, 5)),
        Position(0, 0, "consumer", 4, 3, "finished", None, (4,)),
    )
    data = TraceData(Run(stopped="No progress for 10 s."), pipeline().kernels, pipeline().sites, positions=positions)
    stuck = [(group["blocks"], sorted(group["cycle"]), group["abandoned"]) for group in as_json(data)["stuck"]]
    assert stuck == [([0, 1, 2, 5], ["consumer", "producer"], []), ([3], [], [["consumer", "producer"]]), ([4], [], [])]
    report = printed(data)
    assert "No progress for 10 s." in report and "4 blocks: 0-2, 5" in report and "A cycle of waits" in report
    assert re.search(r"consumer +4 +inside wait for As +1 +producer +gemm.py:10", report)
    assert "Nothing was recorded" not in report


def test_a_cycle_of_three_runs_from_each_waiter_to_the_awaited():
    sites = tuple(Site(role, "w", "wait", waits_for=(other,)) for role, other in ("ab", "bc", "ca"))
    positions = tuple(Position(0, 0, site.role, i, i, "inside", 0, (0,)) for i, site in enumerate(sites))
    data = TraceData(Run(stopped="hung"), (Kernel("k", roles=tuple("abc")),), sites, positions=positions)
    assert "".join(as_json(data)["stuck"][0]["cycle"]) in ("abc", "bca", "cab")


def test_several_ranks_name_the_slowest(tmp_path, capsys):
    paths = [str(tmp_path / f"{rank}.tltrace") for rank in range(3)]
    for rank, path in enumerate(paths):
        Trace(pipeline(mma=900 if rank == 1 else 500, run=card(4, rank=rank))).save(path)
    assert main(["report", *paths]) == 0
    report = capsys.readouterr().out
    assert "Rank 1 is the slowest" in report and report.count("Where the time goes") == 1
    main(["report", *paths, "--format", "json"])
    assert json.loads(capsys.readouterr().out)["slowest"]["rank"] == 1


def test_the_source_comes_from_the_trace_alone(tmp_path):
    file = tmp_path / "k.py"
    file.write_text("on disk\n" * 5)
    data = phases([(work("a", "mma", file=str(file)), 300), (work("b", "mma", file=str(file), line=4), 100)])
    report = printed(with_kernel(data, source=((str(file), 2, "    T.gemm(A[i], B, C)"),)), source=True)
    assert re.search(r"75\.0% +2 T.gemm\(A\[i\], B, C\)", report) and re.search(r"25\.0% +4", report)
    assert "on disk" not in report


def test_one_block():
    block = analysis(phases([(work("a", "mma"), 100)], slow={3: 4}), block=3)["block"]
    assert (block["block"], block["duration_ns"], block["roles"][0]["ranges"][0]["median_ns"]) == (3, 2000, 200)


def test_one_range_by_payload():
    spans = [(0, 1000 * i, 100 + 200 * (i % 2), i % 2 - 1) for i in range(10)]
    data = build([work("a", "mma", payload="int")], [Writer(0, 0, "main", 10_000, spans)])
    (one,) = analysis(data, range="a")["ranges"]
    assert [(row["first"], row["count"], row["median_ns"]) for row in one["payloads"]] == [(-1, 5, 50), (0, 5, 150)]
    assert [part["count"] for part in one["histogram"]] == [5, *[0] * 10, 5]


def test_many_payloads_are_grouped_and_floats_keep_their_value():
    bits = np.array([0.1, *range(1, 99), np.nan], np.float32).view(np.uint32).tolist()
    spans = [(0, 10 * i, 5, payload) for i, payload in enumerate(bits)]
    data = build([work("a", "mma", payload="float")], [Writer(0, 0, "main", 1000, spans)])
    rows = analysis(data, range="a")["ranges"][0]["payloads"]
    assert (len(rows), rows[0]["first"], rows[-1]["last"], sum(row["count"] for row in rows)) == (25, 0.1, "nan", 100)


@pytest.mark.parametrize(
    "options, words",
    [
        ({"block": 9}, "block 9 was not traced; this trace has 0, 1, 2, 3"),
        ({"range": "mmma"}, "no range is named 'mmma'; this trace has 'mma'"),
        ({"kernels": "x"}, "no kernel matches 'x'; this trace has 'main_kernel'"),
        ({"launch": 4}, "launch 4 is not in this trace"),
        ({"format": "pdf"}, "use one of text, json"),
        ({"top": -1}, "give a whole number"),
        ({"block": "3"}, "give a whole number"),
        ({"width": 5}, "from 60"),
    ],
)
def test_a_bad_request_says_what_there_is(options, words):
    with pytest.raises(OptionError, match=words):
        printed(pipeline(), **options)


def test_a_stats_trace_has_no_payloads():
    with pytest.raises(OptionError, match='mode="timeline"'):
        printed(as_stats(pipeline()), range="mma")


def test_the_suffix_picks_the_format_and_a_trace_is_never_overwritten(tmp_path):
    trace = tmp_path / "a.tltrace"
    Trace(pipeline()).save(trace)
    before = trace.read_bytes()
    assert main(["report", str(trace), "-o", str(tmp_path / "a.svg")]) == 0
    assert (tmp_path / "a.svg").read_text().startswith("<svg")
    assert main(["report", str(trace), "--format", "text", "-o", str(trace)]) == 2
    assert trace.read_bytes() == before


def test_reporting_imports_nothing_heavy(tmp_path):
    Trace(pipeline()).save(tmp_path / "a.tltrace")
    code = "import sys, tl_trace.cli; tl_trace.cli.main(sys.argv[1:]); "
    code += "print({'torch', 'tilelang', 'scipy'} & set(sys.modules))"
    out = subprocess.check_output([sys.executable, "-c", code, "report", tmp_path / "a.tltrace"], text=True)
    assert out.splitlines()[-1] == "set()"


def test_every_field_of_the_json_is_documented():
    page = (Path(__file__).parents[2] / "docs" / "report-json.md").read_text()
    seen, hints = set(), [TraceReport, Slowest]
    while hints:
        hint = hints.pop()
        if is_dataclass(hint) and hint not in seen and hint not in (Run, Site):  # those are as in the file
            seen.add(hint)
            hints += get_type_hints(hint).values()
        hints += get_args(hint)
    missing = [(kind.__name__, f.name) for kind in seen for f in fields(kind) if f"`{f.name}`" not in page]
    assert missing == [("SampledRole", "in_twins")]  # which the JSON leaves out


def test_slight_automatic_ranges_share_a_row_and_the_users_do_not():
    slight = [(work(name, "compute", automatic=name != "mine"), 30) for name in ("setup", "fill", "mine")]
    report = printed(phases([(work("gemm", "mma"), 9910), *slight]))
    assert re.search(r"\(2 more, each under 0.5%\) +0.6%", report) and "mine" in report and "setup" not in report
