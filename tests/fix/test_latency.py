"""Timing builds against each other."""

import itertools
from types import SimpleNamespace

import pytest

from onnxreduce._core.request import Run
from onnxreduce._core.side import Side
from onnxreduce._fix import latency
from onnxreduce._fix.plan import Build
from tests.fix.remedies.rewriting import case_of
from tests.helpers import parsed


def test_a_host_that_mostly_delays_the_faster_build_does_not_make_it_the_slower():
    fast, slow = (
        case_of(parsed(f"g (float x) => (float y) {{ y = {op}(x) }}")) for op in ("Neg", "Exp")
    )
    seconds = {fast: itertools.cycle([6.4e-4, 6.7e-4, 4.5e-4]), slow: itertools.cycle([4.8e-4])}
    sides = SimpleNamespace(
        target=Side("tensorrt"), run=lambda case, _: Run(details={"seconds": [next(seconds[case])]})
    )
    scheduler = SimpleNamespace(result=lambda trial, attempt: trial.run())
    found = latency.milliseconds([Build(fast, {}), Build(slow, {})], sides, scheduler)
    assert found == pytest.approx([0.45, 0.48])
