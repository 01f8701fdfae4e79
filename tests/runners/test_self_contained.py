"""Runners need nothing of ours, so that repro.py can embed them and any Python can host them."""

import ast
import sys
from collections import Counter

import pytest

from onnxreduce._core.side import TARGETS, Side
from onnxreduce._report.embed import embed
from tests.helpers import ROOT

MODULES = {path.stem: path for path in (ROOT / "onnxreduce" / "_runners").glob("[a-z]*.py")}
RUNTIMES = {
    "tensorrt": {"cuda"},
    "onnxruntime": {"onnxruntime", "ml_dtypes"},
    "onnx_reference": {"onnx"},
}


def parse(name):
    return ast.parse(MODULES[name].read_text(encoding="utf-8"), feature_version=(3, 8))


@pytest.mark.parametrize("name", sorted(MODULES))
def test_it_imports_only_numpy_and_its_runtime(name):
    nodes = list(ast.walk(parse(name)))
    imported = [each.module or "" for each in nodes if isinstance(each, ast.ImportFrom)]
    imported += [
        alias.name for each in nodes if isinstance(each, ast.Import) for alias in each.names
    ]
    packages = {each.partition(".")[0] for each in imported} - sys.stdlib_module_names
    assert packages <= {"numpy", *RUNTIMES.get(name, ())}


def test_no_two_define_a_name_that_one_script_could_need_twice():
    kinds = ast.FunctionDef | ast.ClassDef
    nodes = [node for name in MODULES for node in parse(name).body]
    names = Counter(node.name for node in nodes if isinstance(node, kinds))
    names.update(ast.unparse(node.targets[0]) for node in nodes if isinstance(node, ast.Assign))
    assert {name for name, count in names.items() if count > 1} <= {"describe", "explain"}


@pytest.mark.parametrize("target", TARGETS)
def test_each_target_has_a_runner(target):
    name = Side(target).runner
    functions = {node.name for node in parse(name).body if isinstance(node, ast.FunctionDef)}
    assert functions >= {"describe", f"build_{name}", f"run_{name}"}


def test_a_script_gets_only_what_its_settings_reach():
    def text(entry, **settings):
        return "\n".join(embed("tensorrt", entry, [{"package": "tensorrt", **settings}])[1])

    plain = text("build_tensorrt")
    assert not any(word in plain for word in ("cuda", "CDLL", "set_flag", "find_spec", ": Any"))
    assert "CDLL" in text("build_tensorrt", plugins=["a.so"]) and "cuda" in text("run_tensorrt")
