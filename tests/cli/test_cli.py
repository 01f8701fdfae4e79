"""The command line: what each spelling means, and what is printed where."""

import json
import re
import shlex
import subprocess
import sys

import pytest
import typer.main

import onnxreduce
from onnxreduce import CheckResult, Failure, Progress
from onnxreduce._cli import live, show, spellings
from onnxreduce._cli.app import app, main
from onnxreduce._core.options import Options
from onnxreduce._setup import demo, doctor
from tests.helpers import COMMAND, ROOT, cli, ort_faults, parsed, report

FAULT = ROOT / "fixtures" / "onnxruntime" / "transpose_matvec"
FAILING = [f"{FAULT}.onnx", "--inputs", f"{FAULT}.npz", "--target", "onnxruntime"]


@pytest.fixture
def run(monkeypatch, capsys):
    """The command line in this process: its exit code, standard output and standard error."""
    monkeypatch.setattr(show, "style", show.Style())

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["onnxreduce", *map(str, words)])
        with pytest.raises(SystemExit) as caught:
            main()
        return caught.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def meaning(run, monkeypatch):
    """What a line of flags hands to the API."""
    calls = []

    def check(model, stop, inputs=None, **options):
        Options.from_keywords(options)
        calls.append({"model": str(model), **options, **({"inputs": inputs} if inputs else {})})
        environment = {"target": {"runtime": "none", "version": ""}}
        return CheckResult(failures=(), differences={}, attempts=1, environment=environment)

    monkeypatch.setattr(onnxreduce, "check", check, raising=False)

    def meaning(line):
        code, _, errors = run("check", *shlex.split(line))
        assert code == 0, errors
        assert calls[-1].pop("model") == "m.onnx"
        return calls[-1]

    return meaning


SHAPES = {"x": [1, 3], "y:0": [2]}


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("m.onnx --memPoolSize=workspace:2097152B", {"workspace": 2}),
        ("m.onnx --input-shapes x:[1,3] y:0:[2]", {"input_shapes": SHAPES}),
        ("m.onnx --model-input-shapes 'x:[1, 3]' --shapes y:0:2", {"input_shapes": SHAPES}),
        ("--onnx=m.onnx \"--shapes=x:1x3,'y:0':2\"", {"input_shapes": SHAPES}),
        ("m.onnx --shapes=a:scalar,b:[]", {"input_shapes": {"a": [], "b": []}}),
        (
            "m.onnx --minShapes=x:1x3 --trt-opt-shapes x:[2,3] --maxShapes x:4x3",
            {"min_shapes": {"x": [1, 3]}, "opt_shapes": {"x": [2, 3]}, "max_shapes": {"x": [4, 3]}},
        ),
        (
            "m.onnx --atol 1e-5 out:0:1e-4 --rtol 0.1 --check-error-stat max y:mean",
            {
                "atol": {"": 1e-5, "out:0": 1e-4},
                "rtol": {"": 0.1},
                "check_error_stat": {"": "max", "y": "mean"},
            },
        ),
        ("--atol 1 y:2 m.onnx --rtol 3 y:4", {"atol": {"": 1, "y": 2}, "rtol": {"": 3, "y": 4}}),
        ("--inputs a.npz m.onnx", {"inputs": "a.npz"}),
        ("--atol 1 -- m.onnx", {"atol": {"": 1}}),
        ("m.onnx --load-inputs a.json b.json", {"inputs": ["a.json", "b.json"]}),
        ("m.onnx --loadInputs=x:x.bin,y:y.bin", {"inputs": "x:x.bin,y:y.bin"}),
        (
            "m.onnx --val-range [-1,1] ids:[2,50] --iters 3 --seed 0",
            {"val_range": {"": [-1, 1], "ids": [2, 50]}, "iterations": 3, "seed": 0},
        ),
        ("m.onnx --data-loader-script d.py:f", {"data_loader_script": "d.py:f"}),
        ("m.onnx --tf32 --plugins a.so b.so", {"tf32": True, "plugins": ["a.so", "b.so"]}),
        (
            "m.onnx --noTF32 --stronglyTyped --builderOptimizationLevel=0 --skipInference",
            {"tf32": False, "strongly_typed": True, "opt_level": 0, "build_only": True},
        ),
        ("m.onnx --memPoolSize=workspace:2G --device=1", {"workspace": 2048, "gpus": [1]}),
        ("m.onnx --max-time 1h30m --timeout 5 -j2", {"max_time": 5400, "timeout": 5, "jobs": 2}),
        (
            "m.onnx --fail-code 1 -11 --check polygraphy run x.onnx --trt --atol 1 --json",
            {
                "fail_code": [1, -11],
                "check": ["polygraphy", "run", "x.onnx", "--trt", "--atol", "1", "--json"],
            },
        ),
        (
            "m.onnx --check trtexec --onnx=x.onnx --fp16",
            {"check": ["trtexec", "--onnx=x.onnx", "--fp16"]},
        ),
        ("m.onnx --check ./c.sh --atol 1", {"check": ["./c.sh", "--atol", "1"]}),
        ("m.onnx --check ./c.sh --fail-code 3", {"check": "./c.sh", "fail_code": [3]}),
        (
            "--check 'python c.py {model} {inputs}' m.onnx --fail-regex 'a b' c",
            {"check": "python c.py {model} {inputs}", "fail_regex": ["a b", "c"]},
        ),
    ],
)
def test_what_a_line_means(meaning, line, options):
    assert meaning(line) == options


def test_a_program_with_a_space_in_its_path(meaning, tmp_path):
    (program := tmp_path / "my check").touch()
    assert meaning(f"m.onnx --check '{program}' -x") == {"check": [str(program), "-x"]}
    assert meaning(f"m.onnx --check '{program}'") == {"check": [str(program)]}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--onnxrt", "--target onnxruntime"),
        ("--onnxrt --providers cuda", "--target onnxruntime --provider cuda"),
        (
            "--onnxrt --graph-optimization-level ort_disable_all",
            "--target onnxruntime --opt-level 0",
        ),
        ("--trt --onnxrt --graph-optimization-level ORT_ENABLE_ALL", "--no-tf32"),
        ("--trt --workspace 4194304", "--no-tf32 --workspace 4"),
        ("--trt --tactic-sources -v", "--no-tf32 --tactic-sources none"),
        ("--build-route -a=off -b=off --build-route=-c=1", "'--build-route=-a=off -b=off -c=1'"),
    ],
)
def test_a_line_means_what_it_does_in_its_own_tool(meaning, theirs, ours):
    assert meaning(f"m.onnx {theirs}") == meaning(f"m.onnx {ours}")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--atol", "--atol"),
        ("--atol high", "--atol takes a number"),
        ("--atol nan", "--atol must be at least 0"),
        ("--atol 1 2", "two values"),
        ("--safe --trt-outputs mark all", "--check.\n--trt-outputs cannot be used. Leave it"),
        ("--sparsity=force", "--sparsity=force cannot be used. Leave it out: it changes"),
        ("--build-route reshape_ppg", "takes switches such as"),
        ("--inputIOFormats=fp16:dla_hwc4", "cannot take 'fp16:dla_hwc4'"),
        ("--workspace 512K", "at least 1 MiB"),
        ("--atoll 1", "--atol"),
        ("--seed x", "--seed"),
        ("--shapes=x:1x-1", "NAME:1x3x224x224"),
        ("--shapes=x:1,y", "not 'y'"),
        ("--val-range [1,0]", "lowest,highest"),
        ("--val-range [0,1,2]", "lowest,highest"),
        ("--max-time soon", "90s"),
        ("--memPoolSize=workspace:1G,dlaSRAM:1", "pool dlaSRAM cannot be set"),
        ("--pool-limit tactic_dram:1G workspace:1G", "pool tactic_dram cannot be set"),
        ("--cosine-similarity-threshold y:0.9 z:0.8", "cannot differ by output"),
        ("--onnxrt --graph-optimization-level high", "takes one of ORT_DISABLE_ALL"),
        ("--inputs x:[2,8,8]", "--input-shapes"),
        ("--inputs gone.npz", "gone.npz"),
    ],
)
def test_a_mistake_is_named_in_text_and_in_json(run, line, words):
    code, output, errors = run("check", f"{FAULT}.onnx", "--json", *shlex.split(line))
    assert code == 2 and words in errors
    assert json.loads(output) == {
        "format": "onnxreduce-error",
        "version": 1,
        "error": "InputError",
        "message": errors.removeprefix("Error: ").strip(),
    }


@ort_faults
def test_json_is_all_of_standard_output(run, tmp_path):
    loader = tmp_path / "loader.py"
    loader.write_text(
        "import numpy\nprint('loading')\ndef load_data():\n"
        "    yield {'x': numpy.zeros((2, 8, 8))}\n"
        f"    yield dict(numpy.load({str(FAULT) + '.npz'!r}))\n"
    )
    flags = [f"{FAULT}.onnx", "--data-loader-script", loader, "--target", "onnxruntime", "--json"]
    code, output, errors = run("check", *flags)
    checked = json.loads(output)
    assert code == 1 and "loading" in errors
    assert checked["fails"] and checked["notes"] == ["Sample 2 of 2 fails."]
    assert checked["failures"][0]["difference"] == checked["differences"]["y"]

    out = tmp_path / "out"
    code, output, _ = run("reduce", *flags, "-o", out, "--keep-values", "--no-diagnose")
    written = {**report(out), "directory": str(out)}
    del written["criterion"]
    assert code == 0 and json.loads(output) == written
    assert report(out)["options"]["data_loader_script"] == "loader.py"


@ort_faults
def test_quiet_and_verbose(run, tmp_path):
    flags = [*FAILING, "-o", tmp_path, "--keep-values", "--no-diagnose"]
    assert run("reduce", *flags, "-q") == (0, "", "")
    code, output, errors = run("reduce", *flags, "--verbose")
    assert code == 0 and "reference: runtime ONNX Runtime" in output and ": verify" in errors


@ort_faults
def test_reduce_names_the_failure_first_and_the_next_step_last(run, tmp_path):
    code, output, errors = run("reduce", *FAILING, "-o", tmp_path, "--keep-values")
    assert code == 0 and errors.count("The model fails: wrong values in 'y'") == 1
    assert "See workaround.onnx." in output and output.endswith("attach bundle.zip.\n")
    original = report(tmp_path)["original_failure"]["difference"]["rel_l2"]
    text = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert f"On the original model, the relative L2 error is {original:.3g}." in text


def test_precision_loss_is_nothing_to_file(run, tmp_path):
    overflow = ROOT / "fixtures" / "tensorrt" / "fp16_layernorm"
    flags = ["--inputs", f"{overflow}.npz", "--target", "onnx-reference", "--keep-values"]
    assert run("reduce", f"{overflow}.onnx", *flags, "-o", tmp_path)[1].endswith("to file.\n")


def test_check_lists_the_worst_of_many_outputs(run, tmp_path):
    names = [f"y{index}" for index in range(11)]
    outputs, nodes = ", ".join(names), " ".join(f"{name} = Neg(x)" for name in names)
    text = f"g (float16[64] x) => ({outputs}, z) {{ {nodes} e = Exp(x) z = Log(e) }}"
    flags = [parsed(text).save(tmp_path)[0], "--target", "onnx-reference"]
    lines = run("check", *flags)[1].splitlines()
    assert lines[1].startswith("  'z'") and lines[9].startswith("  4 more outputs")
    assert run("check", *flags, "--verbose")[1].count("max error") == 12


@pytest.mark.parametrize(
    ("working", "says"),
    [
        ([], "Nothing can run"),
        (["reference"], "You can use --target"),
        (["reference", "tensorrt_rtx --build-only"], "You can use --build-only and"),
        (["reference", "tensorrt_rtx"], "Ready"),
    ],
)
def test_doctor_says_what_its_findings_come_to(working, says):
    subjects = ["reference", "tensorrt_rtx", "tensorrt_rtx --build-only"]
    assert says in doctor.advice(
        [doctor.Availability(each, each in working, "") for each in subjects]
    )


@pytest.mark.parametrize(
    ("release", "option"), [("8.6", "fp16"), ("10", "strongly_typed"), ("11", "strongly_typed")]
)
def test_demo_suits_the_runtime_that_the_worker_loaded(classic, release, option):
    classic(release)
    example = demo.on_tensorrt()
    assert example.about.startswith(f"Using TensorRT {release}.") and example.options[option]


def test_demo_says_why_it_left_tensorrt(classic, run, monkeypatch, tmp_path):
    def reduce(_model, *, target="tensorrt", **_):
        raise onnxreduce.SetupError(f"{target} failed its self-test.")

    classic("10")
    monkeypatch.setattr(onnxreduce, "reduce", reduce)
    _, _, errors = run("demo", "-o", tmp_path)
    assert re.findall(r"(\S+) failed its self-test", errors) == ["tensorrt", "onnx-reference"]


@pytest.mark.parametrize(("verbose", "lines"), [(False, 2), (True, 100)])
def test_plain_progress_is_sparing(monkeypatch, capsys, verbose, lines):
    monkeypatch.setattr(show, "style", show.Style(verbose=verbose))
    with live.show_progress() as progress:
        for step in range(100):
            progress(Progress("delete", 100 - step, 100, step, step * 0.08))
    assert len(capsys.readouterr().err.splitlines()) == lines


def test_no_color_on_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr(show, "style", show.Style())
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    for setting, has_codes in (("", True), ("1", False)):
        monkeypatch.setenv("NO_COLOR", setting)
        show.say("a", bold=True)
        assert ("\x1b" in capsys.readouterr().out) == has_codes


def test_a_name_neither_steers_nor_breaks_the_terminal(tmp_path):
    model = parsed("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    model.model.graph.node[0].output[0] = model.model.graph.output[0].name = "\x1b[2J出力"
    path, _ = model.save(tmp_path)
    done = cli(
        "check", path, "--target", "onnxruntime", env={"PYTHONIOENCODING": "cp1252"}, expect=0
    )
    assert "\x1b" not in done.stdout and "\\u51fa" in done.stdout


def test_help_is_grouped_with_the_common_flags_first(run):
    code, output, _ = run("reduce", "--help")
    assert code == 0
    assert re.findall(r"^(\w[\w ]*):$", output, re.M)[:3] == ["Arguments", "Common", "Inputs"]
    assert run("--version") == (0, f"onnxreduce {onnxreduce.__version__}\n", "")


def test_help_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "reduce", "--help"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "typer" in loaded and loaded.isdisjoint({"numpy", "onnx", "rich", "joblib", "jinja2"})


@pytest.mark.parametrize(
    ("line", "completed"),
    [("red", "reduce"), ("check --val", "--val-range"), ("check --target onnxr", "onnxruntime")],
)
def test_shell_completion(run, monkeypatch, line, completed):
    monkeypatch.setenv("_ONNXREDUCE_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"onnxreduce {line}")
    monkeypatch.setenv("COMP_CWORD", str(len(line.split())))
    assert run()[1].split() == [completed]


def test_the_manual_has_every_command_flag_and_spelling():
    def words(page):
        return set(re.findall(r"[\w-]+", (ROOT / "docs" / page).read_text(encoding="utf-8")))

    commands = typer.main.get_command(app).commands
    flags = {
        flag
        for command in commands.values()
        for each in command.params
        for flag in (*each.opts, *each.secondary_opts)
        if flag.startswith("--")
    }
    assert {*commands, *flags, *onnxreduce.__all__} - words("reference.md") == set()
    assert set(spellings.SPELLINGS) <= flags
    theirs = {flag.partition("=")[0] for each in spellings.SPELLINGS.values() for flag in each}
    assert theirs - words("polygraphy.md") == set()


@pytest.mark.parametrize(("cause", "verb"), [("SIGABRT", "aborted"), ("exit code 3", "died")])
def test_a_crash_is_told_in_words(cause, verb):
    crash = Failure("crash", f"{cause} in build", cause, "build")
    assert show.failure_line(crash) == f"crash in build: the process {verb} ({cause})"


def test_progress_says_what_a_phase_does():
    line = live._line(Progress("chunks", 5, 9, 2, 1.0))
    assert line == "5 of 9 nodes, 2 checks: removing groups of nodes"
