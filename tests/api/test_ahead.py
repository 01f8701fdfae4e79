"""The builds that start beside the search change nothing but the time."""

import json

import onnxreduce
from benchmarks.networks import spliced
from tests.helpers import ort_faults


@ort_faults
def test_the_result_is_that_of_one_job_and_no_whole_model_is_built_twice(tmp_path, monkeypatch):
    monkeypatch.setattr("onnxreduce._shrink.reduction._SLOW_SECONDS", 0)
    monkeypatch.setattr("onnxreduce._shrink.reduction._JOBS_TO_SPARE", 2)
    net = spliced("transformer", "transpose_matvec", 0.5)
    alone, ahead = (
        onnxreduce.reduce(
            net.model, net.inputs, output_dir=tmp_path / str(jobs), target="onnxruntime", jobs=jobs
        )
        for jobs in (1, 2)
    )
    assert ahead.repro.read_bytes() == alone.repro.read_bytes()
    assert ahead.attribution_evidence == alone.attribution_evidence
    assert ahead.diagnosis == alone.diagnosis and ahead.diagnosis.workarounds[0].verified

    checks = map(json.loads, (ahead.directory / "journal.jsonl").read_text().splitlines())
    whole = [each["key"] for each in checks if each["nodes"] >= ahead.original_nodes]
    assert len(whole) == len(set(whole)) >= 4
