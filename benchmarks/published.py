"""`fix` on published models that TensorRT-RTX refuses.

    python -m benchmarks.published NAME [--build-only] [--keep DIR]

The models are downloaded, apart from `smollm2`. Make that with ONNX Runtime GenAI's model builder
from HuggingFaceTB/SmolLM2-135M-Instruct (`-p int4 -e cpu`), in the folder that the error names.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

import onnxreduce
from benchmarks.networks import CACHE, downloaded
from onnxreduce._fix import report

_CORNERS = ("min_shapes", "opt_shapes", "max_shapes")
# "The engine builds in a few seconds, and gives the same answers as the original model does."
_SENTENCE = [101, 1996, 3194, 16473, 1999, 1037, 2261, 3823, 1010, 1998, 3957, 1996, 2168, 6998]
_SENTENCE += [2004, 1996, 2434, 2944, 2515, 1012, 102]
# "The capital of France is Paris, and the capital of Germany is"
_PROMPT = [504, 3575, 282, 4649, 314, 7042, 28, 284, 260, 3575, 282, 4521, 314]


def minilm():
    ids = np.array([_SENTENCE, [*_SENTENCE[:8], 102, *[0] * 12]])
    inputs = {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": 0 * ids}
    profile = (dict.fromkeys(inputs, each) for each in ((1, 2), ids.shape, (4, 64)))
    path = downloaded("minilm-quantized", "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    return path, inputs, profile


def smollm2():
    """The prompt's last token, with the cache that the others leave."""
    session = onnxruntime.InferenceSession(path := CACHE / "smollm2" / "model.onnx")
    caches = [each.name for each in session.get_inputs()[2:]]

    def shapes(new, past):
        own = {"input_ids": (1, new), "attention_mask": (1, past + new)}
        return own | dict.fromkeys(caches, (1, 3, past, 64))

    def step(ids, past):
        mask = np.ones((1, len(ids) + past[0].shape[2]), np.int64)
        own = {"input_ids": np.array([ids]), "attention_mask": mask}
        return own | dict(zip(caches, past, strict=True))

    presents = [name.replace("past_key_values", "present") for name in caches]
    past = session.run(presents, step(_PROMPT[:-1], [np.zeros((1, 3, 0, 64), "f4")] * len(caches)))
    profile = shapes(1, 0), shapes(1, len(_PROMPT) - 1), shapes(16, 112)
    return path, step(_PROMPT[-1:], past), profile


def piper():
    ids = np.random.default_rng(0).integers(10, 60, (1, 24))
    inputs = {"input": ids, "input_lengths": np.array([24]), "scales": np.float32([0.667, 1, 0.8])}
    profile = ({"input": (1, each), "input_lengths": (1,)} for each in (8, 24, 64))
    file = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    return downloaded("piper", "rhasspy/piper-voices", file), inputs, profile


def kokoro():
    random = np.random.default_rng(0)
    inputs = {
        "input_ids": np.array([[0, *random.integers(43, 70, 10), 0]]),
        "speed": np.ones(1, "f4"),
    }
    inputs["style"] = np.float32(0.1 * random.standard_normal((1, 256)))
    profile = ({"input_ids": (1, each)} for each in (4, 12, 24))
    path = downloaded("kokoro", "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
    return path, inputs, profile


MODELS = {each.__name__: each for each in (minilm, smollm2, piper, kokoro)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", choices=MODELS)
    parser.add_argument("--build-only", action="store_true")
    parser.add_argument("--max-time", type=float)
    parser.add_argument("--keep", type=Path, help="A folder for the run.")
    given = parser.parse_args()
    path, inputs, profile = MODELS[given.name]()
    options = dict(zip(_CORNERS, profile, strict=True))
    options |= {"build_only": given.build_only, "max_time": given.max_time}
    with tempfile.TemporaryDirectory() as temporary:
        result = onnxreduce.fix(path, inputs, output_dir=given.keep or temporary, **options)
    print(f"{result.status} in {result.seconds:.0f} s and {result.checks} checks")
    print(*(f"{label}: {value}" for label, value in report.figures(result)), sep="\n")
    for change in result.changes:
        print(f"{change.remedy} at {len(change.nodes)}", *report.remarks(change), sep="\n  ")
    print(*report.further_inputs(result), *result.notes, *report.blocker_rows(result), sep="\n")


if __name__ == "__main__":
    main()
