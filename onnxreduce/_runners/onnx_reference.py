"""ONNX's NumPy evaluator. Unlike ONNX Runtime on the CPU, it rounds FP16 at every node."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator


def build_onnx_reference(model: str, feeds: Any, settings: Any, stage: Any) -> Any:
    proto = onnx.load(model)
    with stage("build"):
        return ReferenceEvaluator(proto)


def run_onnx_reference(model: str, feeds: Any, settings: Any, stage: Any) -> Any:
    evaluator = build_onnx_reference(model, feeds, settings, stage)
    for name, kind in zip(evaluator.input_names, evaluator.input_types):
        if name in feeds and kind.tensor_type.elem_type:
            # An .npz holds BF16, FP8 and strings in other types.
            dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.tensor_type.elem_type)
            feeds = {**feeds, name: feeds[name].astype(dtype, copy=False)}
    with np.errstate(all="ignore"):
        with stage("run"):
            values = evaluator.run(None, feeds)
    arrays = (np.asarray(each) if np.isscalar(each) else each for each in values)
    return dict(zip(evaluator.output_names, arrays))


def describe(settings: Any, log: Any) -> dict[str, Any]:
    return {"runtime": "onnx.reference", "version": onnx.__version__}
