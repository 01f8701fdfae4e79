"""The commands that the docs show do run, and their links lead somewhere."""

import re
import shlex

import pytest

from benchmarks.networks import fixture
from tests.helpers import ROOT, cli, ort_faults, slow

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
SLOW_PAGES = ("fix.md", "lowerings.md", "batch.md")
TAKES_A_TARGET = ("reduce", "fix", "check", "diagnose", "batch")
# The models fail, so these commands say so.
EXITS_WITH_1 = ("check", "diagnose", "verify", "batch", "status")


def commands(page):
    blocks = re.findall(r"^```sh\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)
    lines = "".join(blocks).replace("\\\n", " ").splitlines()
    return [
        shlex.split(line, comments=True)[1:] for line in lines if line.startswith("onnxreduce ")
    ]


@ort_faults
@pytest.mark.parametrize(
    "page",
    [slow(page) if page.name in SLOW_PAGES else page for page in filter(commands, PAGES)],
    ids=lambda page: page.name,
)
def test_commands_run(page, tmp_path):
    (tmp_path / "models").mkdir()
    fixture("transpose_matvec").save(tmp_path)
    for name in ("transpose_matvec", "relu_clip_double"):
        fixture(name).save(tmp_path / "models", name)
    for words in commands(page):
        if words[0] in TAKES_A_TARGET and "--target" not in words:
            words += ["--target", "onnxruntime"]
        is_calm = "--dry-run" in words or "--baseline" in words
        code = int(words[0] in EXITS_WITH_1 and not is_calm)
        cli(*words, cwd=tmp_path, expect=code, env={} if page.name == "README.md" else None)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
