"""A tensor that outgrows its INT8 scale is clipped, which is the calibration's doing."""

import numpy as np

from onnxreduce._explain.lab import Answer, Lab, OtherCause, Setting

QUESTION = OtherCause("calibration", "Does the error come from the INT8 calibration?")
_NO_INT8 = Setting("Build without INT8.", {"calibration_cache": None})
_LARGEST_STEP = 127


def run(lab: Lab) -> Answer | None:
    calibration = lab.sides.target.settings.calibration
    if calibration is None or not lab.is_mismatch:
        return None
    verdict = lab.ask(**_NO_INT8.settings)
    if verdict.fails and lab.failure.rounding:
        evidence = (
            "The cache's scales could explain an error of this size, but the model also fails "
            "without INT8. The scales may hide a fault, so run again without --int8 and the "
            "cache."
        )
        return QUESTION.answer("untested", evidence, "unknown")
    if not verdict.passes:
        return QUESTION.tested("Without INT8", verdict)
    if not lab.failure.rounding:
        evidence = "Without INT8 the failure is gone, but the cache's scales do not explain it."
        return QUESTION.answer("ruled-out", evidence, None, [_NO_INT8])
    evidence = "Without INT8 the failure is gone, and the cache's scales explain its size."
    limits = {name: _LARGEST_STEP * scale for name, scale in calibration.scales.items()}
    lost, name, limit = max((_share_lost(lab, *each), *each) for each in limits.items())
    if lost:
        evidence += (
            f" {name!r} is clipped most: its range ends at {limit:.3g}, which costs it a relative "
            f"error of {lost:.2g}."
        )
    return QUESTION.answer("confirmed", evidence, "precision-loss", [_NO_INT8])


def _share_lost(lab: Lab, name: str, limit: float) -> float:
    value = lab.source.recording.unrounded(name)
    if not isinstance(value, np.ndarray) or value.dtype.kind != "f" or not value.any():
        return 0
    sizes = np.abs(value[np.isfinite(value)].astype(np.float64))
    return float(np.linalg.norm(np.maximum(sizes - limit, 0)) / (np.linalg.norm(sizes) or 1))
