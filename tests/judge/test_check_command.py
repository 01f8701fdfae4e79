"""--check, and the crashes and hangs that only a process can have."""

import sys

import pytest

import onnxreduce
from tests.helpers import cli, parsed, report

PRELUDE = "import os, sys, time\nmodel = open(sys.argv[1], 'rb').read()\n"


def chain():
    return parsed(
        "g (float[4] x) => (float[4] y) { a = Exp(x) b = Tanh(a) c = Sin(b) d = Cos(c) y = Erf(d) }"
    )


def reduce(tmp_path, body, **options):
    script = tmp_path / "my check.py"
    script.write_text(PRELUDE + body)
    net = chain()
    check = [sys.executable, "-S", str(script), "{model}", "{inputs}"]
    return onnxreduce.reduce(
        net.model, net.inputs, output_dir=tmp_path / "out", check=check, **options
    )


def kept(result):
    return [node.op_type for node in result.nodes]


@pytest.mark.parametrize(
    ("body", "options", "expected"),
    [
        (
            "sys.stdout.buffer.write(bytes(range(256)) * 999)\nsys.exit(b'Sin' in model)",
            {},
            ["Sin"],
        ),
        ("sys.exit(3 if b'Sin' in model else 4 if b'Cos' in model else 0)", {}, ["Sin"]),
        ("assert b'Sin' not in model\nif b'Cos' in model: {}['oops']", {}, ["Sin"]),
        ("print('BAD' * (b'Sin' in model))", {"fail_regex": ["B.D"]}, ["Sin"]),
        ("sys.exit(7 if b'Sin' in model else 1)", {"fail_code": [7]}, ["Sin"]),
        ("sys.exit(1 if b'Sin' in model else 5)", {"ignore_fail_code": [5]}, ["Sin"]),
        (
            "print('BAD' * (b'Exp' in model))\nsys.exit(7 * (b'Cos' in model))",
            {"fail_code": [7], "fail_regex": ["BAD"]},
            ["Exp", "Cos"],
        ),
        ("if b'Sin' in model: os.abort()\nsys.exit(b'Cos' in model)", {}, ["Sin"]),
    ],
    ids=["any bytes", "exit code", "exception", "regex", "code", "ignored code", "both", "crash"],
)
def test_only_the_same_failure_counts(tmp_path, body, options, expected):
    assert kept(reduce(tmp_path, body, **options)) == expected


@pytest.mark.slow
def test_a_hang_is_a_failure_of_its_own_kind(tmp_path):
    body = "if b'Sin' in model: time.sleep(600)\nsys.exit(b'Cos' in model)"
    result = reduce(tmp_path, body, timeout=1.5, repeats=1, keep_values=True)
    assert (kept(result), result.failure.kind) == (["Sin"], "hang")


def test_the_command_gets_the_inputs_of_each_candidate(tmp_path):
    body = "import zipfile\nnames = zipfile.ZipFile(sys.argv[2]).namelist()\n"
    body += "assert all(name[:-4].encode() in model for name in names) and names\n"
    assert kept(reduce(tmp_path, body + "sys.exit(2 * (b'Cos' in model))")) == ["Cos"]


def test_a_typo_in_the_check_gives_no_repro_and_is_forgotten_once_mended(tmp_path):
    with pytest.raises(onnxreduce.SetupError, match=r"(?s)trivial.*NameError"):
        reduce(tmp_path, "sys.exit(b'Sin' in modle)")
    assert not (tmp_path / "out").exists()
    assert kept(reduce(tmp_path, "sys.exit(b'Sin' in model)")) == ["Sin"]


def test_a_missing_command_exits_with_2(tmp_path):
    model, _ = chain().save(tmp_path)
    done = cli("reduce", model, "--check", "no-such-program {model}", cwd=tmp_path, expect=2)
    assert "'no-such-program' was not found" in done.stderr


def test_a_check_that_fails_once_by_chance_gives_no_repro(tmp_path):
    net, calls = chain(), []

    def check(model, inputs):
        calls.append(model)
        return len(calls) == 2

    result = onnxreduce.reduce(net.model, net.inputs, output_dir=tmp_path, check=check)
    assert (result.status, result.repro) == ("flaky", None)
    assert not (tmp_path / "repro.onnx").exists()


def test_a_log_in_utf_16_is_readable(tmp_path):
    body = "sys.stdout.buffer.write('no kernel'.encode('utf-16-le') * (b'Sin' in model))"
    result = reduce(tmp_path, body, fail_regex=["no kernel"], keep_values=True, repeats=1)
    assert kept(result) == ["Sin"]
    assert (tmp_path / "out" / "build.log").read_text().strip() == "no kernel"


def test_a_model_that_fails_only_once_does_not_pass(tmp_path):
    model, _ = chain().save(tmp_path)
    (script := tmp_path / "once.py").write_text(
        f"{PRELUDE}if b'Exp' in model and b'Erf' in model and not os.path.exists('seen'):\n"
        "    sys.exit(os.mkdir('seen') or 1)"
    )
    check = "--check", sys.executable, "-S", script, "{model}"
    done = cli("reduce", model, "-o", "out", "--repeats", 1, *check, cwd=tmp_path, expect=2)
    found = report(tmp_path / "out")
    assert (found["status"], found["original_failure"]["kind"]) == ("flaky", "check")
    for text in (done.stdout, (tmp_path / "out" / "report.md").read_text()):
        assert "too rarely" in text and "does not fail" not in text


@pytest.mark.parametrize(("jobs", "has_a_hint"), [(None, True), (1, False)])
def test_the_progress_says_when_jobs_would_help(tmp_path, monkeypatch, jobs, has_a_hint):
    monkeypatch.setattr("onnxreduce._hosted.system.cores", lambda: 4)
    states = []
    reduce(tmp_path, "sys.exit(b'Sin' in model)", jobs=jobs, progress=states.append)
    assert ("--jobs 4" in states[-1].hint) == has_a_hint
