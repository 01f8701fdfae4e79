"""Runners need nothing of ours, so that repro.py can embed them and any Python can host them."""

import ast
import importlib
import inspect
import re
import subprocess
import sys
from collections import Counter
from importlib import resources

import pytest

from onnxreduce._core.side import TARGETS, Side
from onnxreduce._report.embed import embed
from tests.helpers import ROOT

MODULES = {path.stem: path for path in (ROOT / "onnxreduce" / "_runners").glob("[a-z]*.py")}


def parse(name):
    return ast.parse(MODULES[name].read_text(encoding="utf-8"), feature_version=(3, 8))


@pytest.mark.parametrize("name", sorted(MODULES))
def test_it_imports_only_numpy_and_its_runtime(name):
    nodes = list(ast.walk(parse(name)))
    imported = [e.module for e in nodes if isinstance(e, ast.ImportFrom) and not e.level]
    imported += [
        alias.name for each in nodes if isinstance(each, ast.Import) for alias in each.names
    ]
    packages = {each.partition(".")[0] for each in imported} - sys.stdlib_module_names
    # ml_dtypes, which ONNX installs, is imported only for FP8.
    assert "onnxreduce" not in packages and len(packages - {"numpy", "ml_dtypes"}) <= 1


def test_no_two_define_a_name_that_one_script_could_need_twice():
    kinds = ast.FunctionDef | ast.ClassDef
    nodes = [node for name in MODULES if "_worker" not in name for node in parse(name).body]
    names = Counter(node.name for node in nodes if isinstance(node, kinds))
    names.update(ast.unparse(node.targets[0]) for node in nodes if isinstance(node, ast.Assign))
    assert {name for name, count in names.items() if count > 1} <= {"describe", "explain"}


@pytest.mark.parametrize("target", TARGETS)
def test_each_target_has_a_runner(target):
    name = Side(target).runner
    module = f"{name}_worker" if f"{name}_worker" in MODULES else name
    offered = vars(importlib.import_module(f"onnxreduce._runners.{module}"))
    functions = {name for name, each in offered.items() if inspect.isfunction(each)}
    assert functions >= {"describe", f"build_{name}", f"run_{name}"}


@pytest.mark.parametrize("target", TARGETS)
def test_what_a_script_embeds_defines_all_that_it_uses(target):
    name, source = Side(target).runner, MODULES[Side(target).runner].read_text(encoding="utf-8")
    every_key = dict.fromkeys(re.findall(r'"(\w+)" in settings', source))
    imports, definitions = embed(name, f"run_{name}", [{}, every_key])
    lint = [sys.executable, "-m", "ruff", "check", "--isolated", "--select", "F", "-"]
    subprocess.run(lint, input="\n".join([*imports, *definitions]), text=True, check=True)


def test_any_top_level_statement_is_embedded(tmp_path, monkeypatch):
    (tmp_path / "odd.py").write_text(
        '''"""Odd."""
import os.path
import unused
PARTS: list[str] = []
PARTS.append(os.path.basename("a/b"))
def build_odd(settings: dict, stage: object) -> str:
    with stage("build"):
        return PARTS[0]
def run_odd(settings: dict, stage: object) -> str:
    return build_odd(
        settings,
        stage=stage,
    )
'''
    )
    monkeypatch.setattr(resources, "files", lambda package: tmp_path)
    imports, definitions = embed("odd", "run_odd", [{}])
    exec("\n".join([*imports, *definitions]), script := {})
    assert script["run_odd"]({}) == "b"


def test_a_script_gets_only_what_its_settings_reach():
    def text(entry, **settings):
        return "\n".join(embed("tensorrt", entry, [{"package": "tensorrt", **settings}])[1])

    plain = text("build_tensorrt")
    assert not any(word in plain for word in ("cuda", "CDLL", "set_flag", "find_spec", ": Any"))
    assert "CDLL" in text("build_tensorrt", plugins=["a.so"]) and "cuda" in text("run_tensorrt")
