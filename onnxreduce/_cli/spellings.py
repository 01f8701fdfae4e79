"""Command lines as users of Polygraphy and trtexec type them, respelled for our parser."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from onnxreduce._cli.foreign_flags import IGNORED, MANY, MEANINGS, NONE, ONE, REFUSED, WITH_VALUES
from onnxreduce._cli.tool_lines import Line, Word, with_the_tools_meanings
from onnxreduce._core import routes
from onnxreduce._core.errors import InputError
from onnxreduce._core.settings import DEFAULTS, ROWS, TRT, flag_of
from onnxreduce._core.words import listed

SPELLINGS: dict[str, tuple[str, ...]] = {
    "--inputs": ("--load-inputs", "--load-input-data", "--loadInputs"),
    "--expected": ("--load-outputs", "--load-results", "--loadRefOutputs"),
    "--min-cosine": ("--cosine-similarity-threshold",),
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
# What these stand for when no value follows.
_ALONE = {
    "--use-dla": "--dla-core=0",
    "--tactic-sources": "--tactic-sources=none",
    "--preview-features": "--preview=none",
}


def _spellings_of_settings() -> Iterator[tuple[str, tuple[str, ...]]]:
    for name, default in DEFAULTS.items():
        row, ours = ROWS[name], flag_of(f"no_{name}" if default is True else name)
        theirs = (row.polygraphy.get(TRT), row.trtexec)
        tools = [each.flag for each in theirs if each and not each.when]
        yield ours, tuple({*tools, *row.aliases} - {ours, "--use-dla"})


SPELLINGS.update(_spellings_of_settings())
_OURS = {theirs: ours for ours, spellings in SPELLINGS.items() for theirs in spellings}
# After a lone word, these are more likely meant for the check, since we would not use them.
_OF_NO_USE_TO_A_CHECK = {"--atol", "--rtol", "--check-error-stat"}


def respelled(words: Sequence[str], takes: Mapping[str, int]) -> tuple[list[str], list[str]]:
    """The words for our parser, and the flags that are ignored.

    `takes` says how many values each of the command's own flags takes.
    """
    line, rest = _read(words, takes)
    if "--target" in takes:
        _settle_foreign_flags(line, takes)
        with_the_tools_meanings(line)
    result = []
    for word in line.words:
        parts = [each for each in (word.flag or None, word.value) if each is not None]
        result += ["=".join(parts)] if word.flag.startswith("--") else parts
    return result + rest, list(dict.fromkeys(line.ignored))


def _read(words: Sequence[str], takes: Mapping[str, int]) -> tuple[Line, list[str]]:
    """Pair each flag with each of its values. Also returns what follows a lone --."""
    counts = {"--onnx": ONE, **IGNORED, **takes}
    read: list[Word] = []
    further: list[Word] = []
    """Each second or later value of a flag."""
    collecting, pending = None, list(words)
    while pending and pending[0] != "--":
        text = pending.pop(0)
        if read and read[-1].flag == "--build-route" and routes.is_route(text) and text[1:2] != "-":
            read.append(replace(read[-1], value=text))
            continue
        if not _is_flag(text):
            read.append(replace(collecting or Word(""), value=text))
            further += read[-1:] if collecting else []
            continue
        is_last = not pending or bool(re.match("--|-[vqoj]+$", pending[0]))
        if text == "--use-dla" or (text in _ALONE and is_last):
            text = _ALONE[text]
        word, collecting = Word.of(_canonical(text, takes)), None
        word = replace(word, flag=_canonical(word.flag, takes), typed=text.partition("=")[0])
        count = WITH_VALUES.get(word.typed) or counts.get(word.flag, NONE)
        is_optional = word.flag not in takes and is_last
        if word.value is not None or count == NONE or not pending or is_optional:
            read.append(word)
            continue
        is_rest = word.flag == "--check" and not _is_whole_command(pending, takes)
        for _ in range(len(pending) if is_rest else 1):
            read.append(replace(word, value=pending.pop(0)))
        collecting = word if count == MANY and word.flag != "--check" else None
    for word in (each for each in read if each.flag == "--onnx" and each.value):
        word.flag = ""
    if further and not pending and all(each.flag for each in read):
        # As in `--atol 1e-3 model.onnx`: one of the values was the command's argument.
        argument = max(reversed(further), key=lambda each: _likeness_to_a_model(each.value or ""))
        argument.flag = argument.typed = ""
    return Line(read), pending


def _settle_foreign_flags(line: Line, takes: Mapping[str, int]) -> None:
    refused: dict[str, list[str]] = {}
    for word in list(line.words):
        if (meaning := MEANINGS.get(f"{word.typed}={word.value}".lower())) is not None:
            line.words.remove(word)
            line.imply(*meaning.split())
        elif word.flag in IGNORED and word.flag not in takes:
            line.ignore([word])
        elif word.flag in REFUSED and word.flag not in takes:
            has_others = any(each.startswith(f"{word.flag.lower()}=") for each in MEANINGS)
            shown = f"{word.flag}={word.value}" if has_others and word.value else word.flag
            refused.setdefault(REFUSED[word.flag], []).append(shown)
    if refused:
        names = {advice: listed(list(dict.fromkeys(flags))) for advice, flags in refused.items()}
        raise InputError("\n".join(f"{e} cannot be used. {advice}" for advice, e in names.items()))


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
