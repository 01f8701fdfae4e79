"""What a wrapper or a sitecustomize.py prints into our pipes hangs nothing, and spoils nothing."""

import io
import os
import sys

import pytest

import onnxreduce
from benchmarks.networks import fixture
from onnxreduce._hosted.pipes import read_frame, write_frame
from tests.helpers import cli, ort_faults

CHATTER = '(for _ in 1 2 3 4 5 6; do sleep 0.3; printf "licence checked"; done) &\nexec "$@"\n'


def frame(payload):
    write_frame(stream := io.BytesIO(), "reply", 7, payload)
    return stream.getvalue()


def test_output_between_frames_is_skipped():
    stream = io.BytesIO(b"a banner\n" + frame(b"first\n") + b"\xff no line end" + frame(b""))
    assert [read_frame(stream), read_frame(stream)] == [("reply", 7, b"first\n"), ("reply", 7, b"")]


def test_output_inside_a_frame_is_not_taken_for_its_content():
    with pytest.raises(EOFError, match="printed into"):
        read_frame(io.BytesIO(frame(b"0123456789").replace(b"345", b"3 stray 45")))


@ort_faults
@pytest.mark.skipif(os.name != "posix", reason="needs sh")
def test_a_wrapper_that_prints_later(tmp_path):
    (wrapper := tmp_path / "wrapper.sh").write_text(CHATTER)
    net, python = fixture("transpose_matvec"), ["sh", str(wrapper), sys.executable]
    options = {"target": "onnxruntime", "target_python": python, "max_time": 120}
    result = onnxreduce.reduce(net.model, net.inputs, output_dir=tmp_path / "out", **options)
    assert result.status == "reduced" and not result.other_failures


@ort_faults
def test_pythons_that_print_as_they_start(tmp_path):
    """The reference runs in a child of ours, and the target under an agent."""
    (tmp_path / "sitecustomize.py").write_text("print('Welcome', flush=True)")
    model, inputs = fixture("transpose_matvec").save(tmp_path)
    flags = ("--target", "onnxruntime", "--target-python", sys.executable, "--max-time", "2m")
    done = cli("check", model, "--inputs", inputs, *flags, env={"PYTHONPATH": str(tmp_path)})
    assert "wrong values" in done.stdout
