"""report.html, as a browser lays it out."""

import re

import numpy as np
import pytest

from benchmarks.networks import fixture
from onnxreduce._core.failure import Failure
from onnxreduce._core.results import Diagnosis, Experiment, Workaround
from tests.helpers import parsed
from tests.report.browser import ATTACK, measured
from tests.report.reports import RTX, chain, hostile, outputs, publish, read

# The reports forbid scripts, so a page around them does the measuring.
MEASURE = """<script>onload = () => {
  document.body.textContent = JSON.stringify([...document.querySelectorAll("iframe")].map(frame => {
    const page = frame.contentDocument, all = s => [...page.querySelectorAll(s)];
    const boxes = all(".graph rect").map(each => each.getBoundingClientRect());
    const meet = (a, b) =>
      a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
    return {
      headline: all("h1")[0].textContent,
      active: all("script, img, link, iframe, [src], [href]").length,
      overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
      overlaps: boxes.filter(a => boxes.some(b => a != b && meet(a, b))).length,
      spills: all(".graph g").filter(g => g.getBBox().width > g.children[1].getBBox().width + 10)
        .length,
      nodes: all(".graph .node").length,
      fused: all(".graph .node.fused").length,
      charts: all("figure h3").map(each => each.textContent),
    };
  }));
}</script>"""


def diagnosis(*fusions, text="Because."):
    growth = {"growth": [[text, 0, 1e-7], ["b", 5, 0.0], ["c", 9, 1e-2]]}
    drift = Experiment(name="drift", question=text, outcome="confirmed", evidence=text, data=growth)
    return Diagnosis(
        verdict="runtime-bug",
        summary=text,
        experiments=(drift,),
        workarounds=(Workaround(description=text, verified=True, file=text),),
        fusions=fusions,
    )


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    cases = {
        "mismatch": (fixture("layernorm_pow4"), {"diagnosis": diagnosis(("n1_Sub", "n2_Pow"))}),
        "shape": (fixture("maxpool_ceil"), {"actual": outputs(y=[1, 2])}),
        "error": (fixture("loop_condition"), {"failure": Failure("error", "", ATTACK, "parse")}),
        "many": (chain(500, inputs=40), {"status": "partial", "minimal": False}),
        "hostile": (hostile(ATTACK), {"diagnosis": diagnosis((f"neg{ATTACK}",), text=ATTACK)}),
    }
    for name, (network, parts) in cases.items():
        publish(folder / name, network, target=RTX, **parts)
    views = [(name, width) for width in (1100, 400) for name in cases]
    frames = [(f"{name}/report.html", width) for name, width in views]
    return dict(zip(views, measured(folder, frames, MEASURE), strict=True))


def test_pages_load_nothing_and_fit_the_screen(pages):
    for view, page in pages.items():
        faults = {key: page[key] for key in ("active", "overflow", "overlaps", "spills")}
        assert not any(faults.values()), (view, faults)


def test_pages_show_what_their_result_has(pages):
    page = pages["mismatch", 1100]
    assert (page["headline"], page["nodes"], page["fused"]) == ("Likely a runtime bug", 9, 2)
    assert page["charts"] == [
        "Distribution of the error",
        "Actual against expected",
        "Progress of the reduction",
        "Growth of the error",
    ]
    assert pages["shape", 1100]["charts"] == pages["error", 1100]["charts"] == page["charts"][2:3]
    assert pages["many", 1100]["nodes"] == 16
    assert pages["many", 1100]["charts"] == page["charts"][2:3], "six values need no histogram"


@pytest.mark.parametrize(
    ("expected", "actual"),
    [
        ([0.0, 0.0], [1.0, 1.0]),
        ([1e308, -1e308, 1], [-1e308, 1e308, 5]),
        ([1e-320, np.nan], [2e-320, 1]),
        ([1e9, 1e9], [1e9, np.inf]),
        ([True, False], [False, False]),
        ([2**62, 2**62], [2**62 + 1, 2**62]),
        (3.0, 4.0),
        (["a"], ["b"]),
    ],
)
def test_extreme_values_are_reported_without_a_broken_chart(tmp_path, expected, actual):
    times = 100 if np.ndim(expected) else ()
    expected, actual = ({"y": np.tile(each, times)} for each in (expected, actual))
    publish(tmp_path, expected=expected, actual=actual)
    coordinates = re.findall(
        r' (?:c?[xy][12]?|d|width|height)="([^"]*)"', read(tmp_path, "report.html")
    )
    assert coordinates and not re.search("nan|inf", " ".join(coordinates))


def test_anonymised_result_says_what_remains(tmp_path):
    publish(tmp_path, anonymization={"replaced": ["All names."], "remains": ["Two weights."]})
    for name in ("report.md", "report.html"):
        assert re.search("Replaced.*All names.*Remains.*Two weights", read(tmp_path, name), re.S)


def test_bodies_and_functions_are_listed(tmp_path):
    text = """g (float[2] x, bool c) => (float[2] y) {
      y = If(c) <then_branch = t () => (float[2] a) { a = local.twice(x) },
                 else_branch = e () => (float[2] b) { b = Cast<to = 1>(x) }> }
    <domain: "local", opset_import: ["" : 17]> twice (v) => (w) { w = Add(v, v) }"""

    publish(tmp_path, parsed(text))
    page = read(tmp_path, "report.html")
    for part in ("a = local.twice(x)", "Cast(x, to=float)", "w = Add(v, v)", "2 nodes inside"):
        assert part in page
