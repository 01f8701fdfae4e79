"""flan-t5-small's encoder in FP16, by `fix --convert` and by NVIDIA's AutoCast.

python -m benchmarks.autocast prepare DIR     needs transformers and nvidia-modelopt
python -m benchmarks.autocast run DIR         needs TensorRT with strong typing, and a GPU
"""

import argparse
import statistics
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import onnx

import onnxreduce
from onnxreduce._graph.case import Case
from onnxreduce._graph.widen import fp32_nodes
from onnxreduce._runners import onnxruntime, tensorrt_worker

NAME = "google/flan-t5-small"
TOKENS = 512
ROUNDS = 100
SENTENCES = {
    "given": [
        "Translate to German: the house is wonderful.",
        "Summarize: the committee met on Tuesday and agreed to postpone the vote until the "
        "budget is known.",
        "What is the boiling point of water at sea level?",
        "Answer yes or no: can a dog drive a car?",
        "The quick brown fox jumps over the lazy dog.",
        "Review: the battery died after two days. Is this positive or negative?",
        "If 3 pencils cost 45 cents, how much do 11 pencils cost?",
        "Write a short poem about the sea in winter.",
    ],
    "unseen": [
        "def add(a, b): return a + b",
        "Bonjour, pouvez-vous m'indiquer la gare la plus proche ?",
        "Premise: all birds have feathers. Hypothesis: a penguin has feathers. Does it follow?",
        "Hi",
        "Name three planets, in order of their distance from the sun.",
        "The train to Leeds leaves at 14:05 from platform 9, and is running 20 minutes late.",
        "Explain, step by step, why the sky is blue and sunsets are red.",
        "WARNING!!! DISK FULL ON /dev/sda1",
    ],
}


def prepare(folder):
    import torch
    import transformers

    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = transformers.T5EncoderModel.from_pretrained(
                NAME, attn_implementation="eager"
            )

        def forward(self, input_ids, attention_mask):
            return self.inner(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state

    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    for group, sentences in SENTENCES.items():
        (folder / group).mkdir(parents=True, exist_ok=True)
        for number, text in enumerate(sentences):
            feeds = tokenizer([text], padding="max_length", max_length=TOKENS, return_tensors="np")
            np.savez(folder / group / f"{number}.npz", **feeds)
    example, path = tuple(map(torch.from_numpy, feeds.values())), folder / "fp32.onnx"
    torch.onnx.export(
        Encoder().eval(), example, path, input_names=list(feeds), dynamo=True, external_data=False
    )
    words = ["--onnx_path", path, "--output_path", folder / "autocast.onnx", "--keep_io_types"]
    words += ["--calibration_data", folder / "given"]
    subprocess.run([sys.executable, "-m", "modelopt.onnx.autocast", *words], check=True)


def worst_error(path, samples, expected):
    """Relative L2, over the positions that are not padding."""
    settings, errors = {"strongly_typed": True, "engine": str(path)}, []
    for feeds, want in zip(samples, expected, strict=True):
        (got,) = tensorrt_worker.run_tensorrt(str(path), feeds, settings, nullcontext).values()
        real = feeds["attention_mask"] != 0
        errors.append(np.linalg.norm((got - want)[real]) / np.linalg.norm(want[real]))
    return np.max(errors)


def run(folder):
    original = folder / "fp32.onnx"
    options = {"convert": "fp16", "ignore_padding": "attention_mask", "strongly_typed": True}
    result = onnxreduce.fix(original, folder / "given", output_dir=folder / "fixed", **options)
    print(
        f"{result.status} in {result.seconds:.0f} s:",
        [(e.remedy, len(e.nodes)) for e in result.changes],
    )
    paths = {"FP32": original, "AutoCast": folder / "autocast.onnx", "fix": result.file}
    samples = [dict(np.load(each)) for each in sorted((folder / "unseen").glob("*.npz"))]
    session = onnxruntime.build_onnxruntime(original, {}, {"level": "ORT_DISABLE_ALL"}, nullcontext)
    expected = [session.run(None, feeds)[0] for feeds in samples]
    timers = [
        tensorrt_worker.timer_tensorrt(str(path), samples[0], {"strongly_typed": True}, nullcontext)
        for path in paths.values()
    ]
    rounds = [[timer() for timer in timers] for _ in range(ROUNDS)]
    print("| Model | Nodes in FP32 | Error on unseen sentences | ms |")
    for (name, path), seconds in zip(paths.items(), zip(*rounds, strict=True), strict=True):
        model = onnx.load(path)
        for weight in (each for each in model.graph.initializer if len(each.raw_data) > 1 << 16):
            weight.ClearField("raw_data")
        nodes, error = len(fp32_nodes(Case(model, {}))), worst_error(path, samples, expected)
        print(f"| {name} | {nodes} | {error:.2g} | {1e3 * statistics.median(seconds):.3f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["prepare", "run"])
    parser.add_argument("folder", type=Path)
    given = parser.parse_args()
    {"prepare": prepare, "run": run}[given.step](given.folder)
