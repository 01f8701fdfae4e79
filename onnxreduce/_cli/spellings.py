"""Command lines as users of Polygraphy and trtexec type them, respelled for our parser."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence

from onnxreduce._core.errors import InputError
from onnxreduce._core.settings import DEFAULTS, ROWS, TRT, flag_of

SPELLINGS: dict[str, tuple[str, ...]] = {
    "--inputs": ("--load-inputs", "--load-input-data", "--loadInputs"),
    "--expected": ("--load-outputs", "--load-results"),
    "--input-shapes": ("--model-input-shapes", "--model-inputs", "--shapes"),
    "--min-shapes": ("--trt-min-shapes", "--minShapes"),
    "--opt-shapes": ("--trt-opt-shapes", "--optShapes"),
    "--max-shapes": ("--trt-max-shapes", "--maxShapes"),
    "--iterations": ("--iters",),
    "--atol": ("--abs-tol",),
    "--rtol": ("--rel-tol",),
    "--gpus": ("--device",),
    "--check": ("--check-inference",),
    "--fail-code": ("--fail-returncode",),
    "--ignore-fail-code": ("--ignore-fail-returncode",),
}
_IMPLIED = ("--trt", "--onnxrt", "--sparsity=disable")
# What these stand for when no value follows.
_ALONE = {"--use-dla": "--dla-core=0", "--tactic-sources": "--tactic-sources=none"}
_ADVICE = {
    "--best --fp8 --int4": "Name the precisions: --fp16, --bf16, --int8. Q/DQ nodes need no more.",
    "--pool-limit": "Use --workspace SIZE.",
    "--sparsity": "Use --sparsity=enable. force changes the weights, and so the right outputs.",
    "--save-timing-cache": "--timing-cache reads one, and a repro that needs one comes with it.",
    "--mode": "One search does the work of both modes.",
    "--error-quantile": "--check-error-stat quantile always takes the 0.99 quantile.",
    "--saveEngine --save-engine": "Leave it out: no engine is kept. Build fixed.onnx or repro.onnx "
    "as you build any model.",
    "--loadEngine --model-type": "Name the ONNX model: an engine cannot be cut.",
    "--validate": "Leave it out: NaN and Inf are always compared.",
    "--trt-outputs --onnx-outputs --markDebug": "Leave it out: reduce finds the wrong nodes, and "
    "extra outputs can hide a fusion fault. --outputs chooses among the model's own.",
    "--save-inputs --save-outputs --save-results --dumpOutput --exportOutput": "Leave it out: "
    "reduce writes inputs.npz, expected.npz and actual.npz for the repro.",
    "--inputIOFormats --outputIOFormats": "Leave it out: the model's own I/O types are used.",
    "--warmUp --warm-up --duration --avgRuns --useCudaGraph --useSpinWait --noDataTransfers "
    "--dumpProfile --exportProfile --separateProfileRun --exportTimes": "Leave it out: it is for "
    "timing. fix reports the latency before and after.",
    "--profilingVerbosity --dumpLayerInfo --exportLayerInfo": "Leave it out: reduce writes "
    "build.log, and its report shows the fused layers.",
    "--fail-fast --explicitBatch --no-reduce-inputs --no-reduce-outputs --show-output": "Leave it "
    "out: onnxreduce has no need of it.",
}
_ELSEWHERE = {flag: advice for flags, advice in _ADVICE.items() for flag in flags.split()}


def _spellings_of_settings() -> Iterator[tuple[str, tuple[str, ...]]]:
    for name, default in DEFAULTS.items():
        row, ours = ROWS[name], flag_of(f"no_{name}" if default is True else name)
        theirs = (row.polygraphy.get(TRT), row.trtexec)
        tools = [each.flag for each in theirs if each and not each.when]
        yield ours, tuple({*tools, *row.aliases} - {ours, *_ELSEWHERE, *_ALONE})


SPELLINGS.update(_spellings_of_settings())
_OURS = {theirs: ours for ours, spellings in SPELLINGS.items() for theirs in spellings}
# After a lone word, these are more likely meant for the check, since we would not use them.
_OF_NO_USE_TO_A_CHECK = {"--atol", "--rtol", "--check-error-stat"}

NONE, ONE, MANY = range(3)


def respelled(words: Sequence[str], takes: Mapping[str, int]) -> list[str]:
    """`takes` says how many values each of the command's own flags takes."""
    result: list[str] = []
    further: list[int] = []
    """Where `result` holds a second or later value of a flag."""
    refused: dict[str, list[str]] = {}
    has_argument, collecting = False, ""
    pending = list(words)
    while pending:
        word = pending.pop(0)
        if word == "--":
            return [*result, word, *pending]
        if not _is_flag(word):
            further += [len(result)] if collecting else []
            has_argument = has_argument or not collecting
            result.append(f"{collecting}={word}" if collecting else word)
            continue
        if word in _IMPLIED and "--target" in takes:
            collecting = ""
            continue
        if word in _ALONE and (word not in takes or not pending or pending[0].startswith("--")):
            word = _ALONE[word]
        typed, equals, value = _canonical(word, takes).partition("=")
        flag, collecting = _canonical(typed, takes), ""
        if flag in _ELSEWHERE and flag not in takes:
            refused.setdefault(_ELSEWHERE[flag], []).append(flag)
        if flag == "--onnx" and equals:
            result.append(value)
            has_argument = True
        elif equals or takes.get(flag, NONE) == NONE or not pending:
            result.append(flag + equals + value)
        elif flag == "--check":
            count = 1 if _is_whole_command(pending, takes) else len(pending)
            result += [f"{flag}={each}" for each in pending[:count]]
            del pending[:count]
        else:
            result += [flag, pending.pop(0)]
            collecting = flag if takes[flag] == MANY else ""
    if refused:
        lines = (f"There is no {' or '.join(flags)}. {advice}" for advice, flags in refused.items())
        raise InputError("\n".join(lines))
    if further and not has_argument:
        # As in `--atol 1e-3 model.onnx`: one of the values was the command's argument.
        values = {index: result[index].partition("=")[2] for index in reversed(further)}
        index = max(values, key=lambda each: _likeness_to_a_model(values[each]))
        result[index] = values[index]
    return result


def _canonical(flag: str, takes: Mapping[str, int]) -> str:
    return _OURS[flag] if flag not in takes and _OURS.get(flag) in takes else flag


def _is_flag(word: str) -> bool:
    return word.startswith("-") and not re.match(r"-[\d.]|-$", word)


def _is_whole_command(rest: Sequence[str], takes: Mapping[str, int]) -> bool:
    """Whether the first word after --check is all of it. If not, it takes the rest of the line."""
    if re.search(r"\s", rest[0]) and not os.path.isfile(rest[0]):
        return True
    flags = {_canonical(word.partition("=")[0], takes) for word in rest[1:] if _is_flag(word)}
    return all(map(_is_flag, rest[1:2])) and flags <= takes.keys() - _OF_NO_USE_TO_A_CHECK


def _likeness_to_a_model(word: str) -> tuple[bool, bool]:
    return word.lower().endswith((".onnx", ".toml")), os.path.exists(word)
