"""How much of a quantised MiniLM `fix --metric` keeps in INT8.

python -m benchmarks.quantised prepare DIR     needs huggingface_hub and tokenizers
python -m benchmarks.quantised run DIR [--target onnxruntime]

The model gets mean pooling, so that its output is the sentence's embedding. ONNX Runtime's
quantiser gives it symmetric INT8 Q/DQ nodes, as TensorRT takes them.
"""

import argparse
import pydoc_data.topics
import random
import re
from pathlib import Path

import numpy as np
import onnx
import onnx.compose
import onnx.parser

import onnxreduce
from benchmarks.measure import print_header, print_row

NAME = "Xenova/all-MiniLM-L6-v2"
BATCH, TOKENS, SAMPLES = 16, 32, 4
POOLING = """<ir_version: 6, opset_import: ["" : 13]>
pool (float[B,S,384] last_hidden_state, int64[B,S] attention_mask) => (float[B,384] embedding)
<int64[1] tokens = {1}, int64[1] last = {2}> {
    real = Cast<to = 1>(attention_mask)  weights = Unsqueeze(real, last)
    kept = Mul(last_hidden_state, weights)  total = ReduceSum<keepdims = 0>(kept, tokens)
    embedding = LpNormalization(total)
}"""


def _sentences():
    """From Python's own language reference, which every Python has."""
    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    sentences = sorted(set(re.findall(r"(?<=\. )[A-Z][a-z ,]{30,150}\.", text)))
    return random.Random(0).sample(sentences, 2 * SAMPLES * BATCH)


def _with_pooling(model):
    model = onnx.version_converter.convert_version(model, 13)
    pool = onnx.parser.parse_model(POOLING).graph
    model.graph.node.extend(pool.node)
    model.graph.initializer.extend(pool.initializer)
    model.graph.output[0].CopyFrom(pool.output[0])
    model.graph.output[0].type.tensor_type.shape.dim[0].dim_param = "batch_size"
    return model


def prepare(folder):
    from huggingface_hub import hf_hub_download
    from onnxruntime import quantization
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))
    tokenizer.enable_padding(length=TOKENS)
    tokenizer.enable_truncation(TOKENS)
    encoded = tokenizer.encode_batch(_sentences())
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    for number in range(2 * SAMPLES):
        own = encoded[number * BATCH :][:BATCH]
        (group := folder / ("given" if number < SAMPLES else "unseen")).mkdir(
            parents=True, exist_ok=True
        )
        feeds = {name: [getattr(each, field) for each in own] for name, field in fields.items()}
        np.savez(group / f"{number}.npz", **feeds)
    onnx.save(
        _with_pooling(onnx.load(hf_hub_download(NAME, "onnx/model.onnx"))), folder / "float.onnx"
    )

    class Given(quantization.CalibrationDataReader):
        samples = (dict(np.load(each)) for each in sorted((folder / "given").iterdir()))

        def get_next(self):
            return next(self.samples, None)

    quantization.quantize_static(
        folder / "float.onnx",
        folder / "int8.onnx",
        Given(),
        op_types_to_quantize=["MatMul"],
        extra_options={"ActivationSymmetric": True},
    )


def run(folder, target):
    options = {"reference_model": folder / "float.onnx", "metric": "cosine", "target": target}
    result = onnxreduce.fix(
        folder / "int8.onnx", folder / "given", output_dir=folder / "fixed", **options
    )
    print(f"{result.status} in {result.seconds:.0f} s and {result.checks} checks")
    print_header("Model", "Work in INT8", "Least cosine", "On unseen sentences", "ms")
    rows = [
        (
            "quantised",
            folder / "int8.onnx",
            result.quantised_before,
            result.score_before,
            result.original_ms,
        ),
        ("fixed", result.file, result.quantised_after, result.score_after, result.fixed_ms),
    ]
    for name, path, share, score, ms in rows:
        unseen = onnxreduce.check(path, folder / "unseen", repeats=1, **options).score
        print_row(name, f"{share:.0%}", f"{score:.4f}", f"{unseen:.4f}", f"{ms:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["prepare", "run"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--target", default="tensorrt")
    given = parser.parse_args()
    prepare(given.folder) if given.step == "prepare" else run(given.folder, given.target)
