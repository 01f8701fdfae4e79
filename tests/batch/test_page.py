"""summary.html for a thousand models, in a real browser."""

from dataclasses import replace

import pytest

from onnxreduce._batch.publish import publish
from tests.batch.records import ROUNDING, error, failing, night_of, passing, reduced, waiting
from tests.report.browser import ATTACK, measured

MEASURE = """<script>onload = async () => {
  const views = [];
  for (const frame of document.querySelectorAll("iframe")) {
    const page = frame.contentDocument, all = s => [...page.querySelectorAll(s)];
    const shown = () => all("details[open] .item").filter(each => each.offsetParent)
      .map(each => each.id || each.firstElementChild.textContent);
    const field = page.getElementById("filter"), view = {
      headline: all("h1")[0].textContent,
      active: all("script, img, link, iframe, [src]").length,
      sections: all("section").map(each => each.id),
      shown: shown(),
    };
    for (const words of ["S123", "resize 4711", "no such thing", "attack", ""]) {
      field.value = words;
      field.dispatchEvent(new Event("input"));
      view[words] = shown();
    }
    all("details").forEach(each => each.open = true);
    view.overflow = page.documentElement.scrollWidth - page.documentElement.clientWidth;
    views.push(view);
  }
  document.body.textContent = JSON.stringify(views);
}</script>"""


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    records = [reduced(f"s{n}", "refusal", verdict="unsupported") for n in range(150)]
    records += [reduced(f"s{n}", "common") for n in range(150, 170)]
    rounding = failing("", ROUNDING, state="no-local-culprit", finished=True)
    records += [replace(rounding, name=f"s{n}") for n in range(170, 200)]
    records += [reduced("rare", "rare", operators=("Resize",))]
    records += [reduced(f"attack{ATTACK}", "odd", error(ATTACK), (ATTACK,), "unknown")]
    records += [waiting("export", state="bad-model", error=ATTACK)]
    records += [passing(f"s{n}") for n in range(200, 995)]
    first = night_of(*records, reduced("mended", "gone"), passing("broken"))
    second = night_of(*records, passing("mended"), reduced("broken", "fresh"), after=first)
    folder = tmp_path_factory.mktemp("pages")
    for name, summary in {"first": first, "second": second}.items():
        summary.notes = {"rare": "NVIDIA #4711", "odd": ATTACK}
        (folder / name).mkdir()
        publish(summary, folder / name)
    views = [("first", 1100), ("second", 1100), ("second", 400)]
    frames = [(f"{name}/summary.html", width) for name, width in views]
    return dict(zip(views, measured(folder, frames, MEASURE), strict=True))


def test_text_stays_text_and_the_page_fits_the_screen(pages):
    for page in pages.values():
        assert (page["active"], page["overflow"], len(page["attack"])) == (1, 0, 2)


def test_what_can_be_filed_leads_and_the_rest_is_folded(pages):
    page = pages["first", 1100]
    assert page["shown"] == ["fault-common", "fault-gone", "fault-rare", "fault-odd", "export"]
    assert page["sections"][:3] == ["runtime-bug", "unknown", "unsupported"]


def test_with_a_baseline_only_what_changed_is_open(pages):
    page = pages["second", 1100]
    assert page["headline"] == (
        "1 new fault, 1 job newly failing; 4 known faults, 1 fixed; no longer failing: 'mended'"
    )
    assert page["sections"][:2] == ["new", "fixed"]
    assert page["shown"][:2] == ["fault-fresh", "broken"] and len(page["shown"]) == 3


def test_the_filter_looks_into_what_is_folded(pages):
    for page in pages.values():
        assert page["S123"] == ["fault-refusal", "s123"]
        assert (page["resize 4711"], page["no such thing"]) == (["fault-rare"], [])
        assert page[""] == page["shown"]
