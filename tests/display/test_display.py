"""Plans and reports as HTML, and the names of tasks."""

import re
from xml.etree import ElementTree

import awkward as ak
import dask
import dask_awkward as dak
import hist.dask
import numpy as np
import pytest
from dask.utils import key_split

import distrag
from distrag.columns.spans import Skipped
from distrag.demo import adl
from distrag.demo.files import write_events
from distrag.engine.reports import Computation, Expected
from distrag.metering import STAGES

MARKUP = '<script>alert(1)</script> & "$x$" </svg><b a=\''


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_events(tmp_path_factory.mktemp("display") / "events.root", 2000, 0)


@pytest.fixture
def events(file):
    with distrag.enable(fallback="ignore"):
        yield distrag.read(file, step_size=100)


def filled(values):
    return hist.dask.Hist.new.Reg(10, 0, 200).Double().fill(values)


def double(x):
    return x * 2


def page_of(shown):
    """An XML parser refuses whatever is not well formed."""
    return ElementTree.fromstring(shown._repr_html_().encode())


def boxes_of(plan):
    groups = page_of(plan).iter("g")
    return [(g.get("class").removeprefix("distrag-"), *[line.text for line in g.iter("text")]) for g in groups]


def rows_of(element):
    return [["".join(cell.itertext()) for cell in row] for row in element.findall(".//tbody/tr")]


def test_the_picture_goes_from_columns_to_results():
    with distrag.enable(fan_in=4):
        events = dak.from_awkward(adl.events(100), 20)
        plan = distrag.explain(filled(adl.q3(events)), ak.max(events.MET_pt))
    source, kernel, merge, *results = boxes_of(plan)
    assert source == ("input", "input: from-awkward", "20 partitions, 3 columns", "Jet_eta, Jet_pt, MET_pt")
    assert kernel[:2] == ("kernels", "kernel 0") and kernel[2].endswith("in 20 tasks")
    assert merge == ("merge", "merge", "20 → 5 → 2 → 1")
    assert results == [("result", "result: histogram"), ("result", "result: max")]
    assert [box.parents for box in plan._boxes] == [(), (0,), (1,), (2,), (2,)]
    assert page_of(plan).find("details/pre").text == plan.kernels[0].source
    assert not any("open" in each.attrib for each in page_of(plan).iter("details"))


def test_a_second_pass_reads_the_input_and_the_first_result(events):
    plan = distrag.explain(filled(events.MET_pt[events.MET_pt > ak.mean(events.MET_pt)]))
    assert [(box.title, box.parents) for box in plan._boxes][1:4] == [
        ("kernel 0", (0,)),
        ("merge", (1,)),
        ("kernel 1", (0, 2)),
    ]


def test_fallbacks_stand_where_they_run(events):
    doubled = dak.map_partitions(double, events.Jet_pt + 1)
    plan = distrag.explain(filled(ak.flatten(ak.enforce_type(doubled, "var * float64"))))
    boxes = boxes_of(plan)
    assert [box[0] for box in boxes] == ["input", "kernels", "fallback", "kernels", "merge", "result"]
    assert boxes[2][1].endswith("double") and boxes[3][-1] == "fallback: ak.enforce_type"
    assert rows_of(page_of(plan)) == [list(fallback) for fallback in plan.fallbacks]


def test_hundreds_of_columns_and_results_are_counted_and_folded():
    names = [f"column_{k:03}" for k in range(300)]
    with distrag.enable():
        wide = dak.from_awkward(ak.Array({name: np.arange(4.0) for name in names}), 2)
        plan = distrag.explain([ak.sum(wide[name]) for name in names])
    source, *_, results = boxes = boxes_of(plan)
    assert len(boxes) == 4 and results == ("result", "result: sum (300 of them)")
    assert source[-1] == f"and {300 - ' '.join(source).count('column_')} more"
    assert [each.text for each in page_of(plan).findall("details//code")] == names


def test_field_and_function_names_stay_text():
    def function(x):
        return x

    function.__name__ = function.__qualname__ = MARKUP
    with distrag.enable():
        odd = dak.from_awkward(ak.Array({MARKUP: [1, 2], "bell\a": [3, 4]}), 2)
        page = page_of(distrag.explain(dak.map_partitions(function, odd[MARKUP] + odd["bell\a"])))
    assert page.find(".//script") is None
    assert [each.text for each in page.findall("details//code")] == [MARKUP, r"bell\x07"]
    assert MARKUP in rows_of(page)[0][0]


def test_a_report_has_its_stages_and_what_was_skipped(file, tmp_path):
    broken = tmp_path / "<i>&broken.root"
    broken.write_text("not a ROOT file" * 99)
    with pytest.warns(UserWarning, match="skipped 1 file"):
        distrag.compute(ak.sum(distrag.read([file, broken], on_error="skip").MET_pt))
    report = distrag.report()
    stages, workers, skipped = map(rows_of, page_of(report).iter("table"))
    assert [row[:2] for row in stages] == [[name, f"{report.stages[name].seconds:.3f}"] for name in STAGES]
    assert workers[0][:2] == ["this process", "2,000"]
    assert skipped == [[str(broken), "0 to the end", report.skipped[0].reason]]


def test_hundreds_of_workers_and_skipped_ranges_are_folded():
    ranges = [Skipped("caf\udce9.root", k, k + 1, MARKUP) for k in range(200)]
    computation = Computation({"layer": Expected(300, "input")}, ranges)
    for k in range(300):
        record = {"layer": "layer", "task": k, "worker": f"<{k}>", "events": 1, "bytes": 0, "skipped": [], "pauses": []}
        computation.hear({**record, "elapsed": k, **dict.fromkeys(("seconds", "busy", "peaks"), [k] * len(STAGES))})
    page = page_of(computation.report())
    _, busiest, others, first, later = map(rows_of, page.iter("table"))
    assert [row[0] for row in busiest + others] == [f"<{k}>" for k in reversed(range(300))]
    assert first + later == [[r"caf\udce9.root", f"{k} to {k + 1}", MARKUP] for k in range(200)]
    assert [each.text for each in page.iter("summary")] == [f"{len(others)} more", f"{len(later)} more"]


def names_of(*collections):
    return {key_split(key) for key in dask.base.collections_to_dsk(collections)}


def test_tasks_are_named_after_what_they_compute(events):
    above = events.MET_pt[events.MET_pt > ak.mean(events.MET_pt)]
    assert {"read-fused-mean", "merge-mean", "read-fused-histogram", "merge-histogram"} <= names_of(filled(above))
    assert "merge-histogram-and-sum" in names_of(filled(events.MET_pt), ak.sum(events.MET_pt))
    many = names_of(filled(events.MET_pt), ak.sum(events.MET_pt), adl.q3(events))
    assert "read-fused-flatten-and-others" in many
    assert all(re.fullmatch("[a-z]+(-[a-z]+)*", name) for name in many)


def test_tasks_on_persisted_data_say_so(events):
    kept = distrag.persist(events)
    assert "resident-fused-histogram" in names_of(filled(kept.MET_pt))
    assert "resident-to-array" in names_of(dak.map_partitions(double, kept.MET_pt))


def test_a_plan_shows_the_chosen_devices_source_and_what_drives_it():
    x = dak.from_awkward(ak.Array([[2.0, 1.0], [3.0]]), 1)
    with distrag.enable():
        lowest, ordered = ak.min(x, axis=1), ak.sort(x, axis=1)
        on_cpu, on_gpu = (distrag.explain(lowest, device=device) for device in ("cpu", "gpu"))
        sorting = repr(distrag.explain(ordered, device="gpu"))
    assert "BLOCK_ROWS" in on_cpu.kernels[0].source and "run_row" in on_gpu.kernels[0].source
    assert on_cpu.drivers == ["a loop over blocks of rows"] and "on the CPU" in repr(on_cpu)
    assert on_gpu.drivers[0].startswith("a thread for each row; teams") and on_gpu.device == "gpu"
    assert "segmented_reduce" in on_gpu.drivers[0] and "segmented_reduce" not in sorting
    assert "segmented_sort" in sorting and "between kernels: a scan" in sorting
