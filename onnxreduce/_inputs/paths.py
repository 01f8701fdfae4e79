"""What `--inputs` names: files, folders, and trtexec's NAME:FILE pairs."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from onnxreduce._core.errors import InputError
from onnxreduce._inputs.formats import read_samples, read_tensor, readable
from onnxreduce._inputs.given import Given

_SAMPLE_SUFFIXES = (".npz", ".json", ".npy")


def read_paths(words: Sequence[str], names: Sequence[str], kind: str = "input") -> Iterator[Given]:
    """Each path gives samples of its own, while all pairs make one.

    `names` are those of the model's inputs, or with the `kind` "output", of its outputs.
    """
    paired: dict[str, Any] = {}
    for word in words:
        for name, path in located(word):
            if name is None:
                yield from _folder(path, names, kind) if os.path.isdir(path) else read_samples(path)
            elif name in paired:
                raise InputError(
                    f"--inputs gives {name!r} twice. Use one NAME:FILE for each input."
                )
            else:
                paired[name] = read_tensor(path)[1]
    if paired:
        yield Given("--inputs", paired)


def located(word: str) -> list[tuple[str | None, Path]]:
    """The files in one value of `--inputs`, each with the tensor's name if that is given."""
    if not word:
        raise InputError("--inputs is empty. Name a file or a folder.")
    if os.path.exists(word):
        return [(None, Path(word))]
    # A comma separates pairs, unless it is part of a name or a path.
    parts = word.split(",")
    pairs = list(filter(None, map(_pair, parts)))
    if len(pairs) == len(parts):
        return pairs
    if (pair := _pair(word)) and not re.search(":.*,", pair[0] or ""):
        return [pair]
    if re.fullmatch(r".+:\[[\d, ]*\]", word):
        raise InputError(f"--inputs takes files. For a shape, use --input-shapes {word}.")
    lost = next(part for part in parts if not _pair(part)) if pairs else word
    raise InputError(f"The inputs {lost} do not exist. Check the path.")


def _pair(text: str) -> tuple[str | None, Path] | None:
    # Both a name (input:0) and a path (C:\x.bin) may hold colons, so the disk decides.
    for colon in re.finditer(":", text):
        name, path = text[: colon.start()], os.path.expanduser(text[colon.end() :])
        if name and os.path.isfile(path):
            return name.strip("'\""), Path(path)
    return None


def _folder(folder: Path, names: Sequence[str], kind: str) -> Iterator[Given]:
    with readable(folder):
        entries = sorted((each for each in folder.iterdir() if each.name[0] != "."), key=_in_order)
    sets = [each for each in entries if re.fullmatch(r"test_data_set_?\d+", each.name, re.I)]
    matches = (re.fullmatch(rf"{kind}_(\d+)\.pb", each.name, re.I) for each in entries)
    numbered = {int(match[1]): folder / match[0] for match in matches if match}
    files = [each for each in entries if each.suffix.lower() in _SAMPLE_SUFFIXES]
    suffixes = sorted({each.suffix.lower() for each in files})
    if sets:
        for each in sets:
            yield from _folder(each, names, kind)
    elif numbered:
        yield _test_data_set(folder, numbered)
    elif len(suffixes) != 1:
        fault = f"mixes {' and '.join(suffixes)} files" if suffixes else "holds no inputs"
        raise InputError(
            f"The folder {folder} {fault}. It must hold test_data_set_N folders, {kind}_N.pb "
            "files, or files of one kind: .npz, .json or .npy. Or name the files themselves."
        )
    elif suffixes == [".npy"] and (len(names) > 1 or any(each.stem in names for each in files)):
        yield Given(str(folder), {each.stem: read_tensor(each)[1] for each in files})
    else:
        for each in files:
            yield from read_samples(each)


def _test_data_set(folder: Path, numbered: dict[int, Path]) -> Given:
    """A tensor's own name counts; with none, ONNX's convention is the order of the inputs."""
    tensors = [read_tensor(path) for path in numbered.values()]
    if len({name for name, _ in tensors if name}) == len(tensors):
        return Given(str(folder), dict(tensors))
    if any(name for name, _ in tensors) or list(numbered) != list(range(len(numbered))):
        raise InputError(
            f"The tensors in {folder} neither have a name each, nor are all unnamed and numbered "
            "from 0. Give each as NAME:FILE."
        )
    return Given(str(folder), [value for _, value in tensors], ordered=True)


def _in_order(path: Path) -> list[int | str]:
    """2 comes before 10."""
    parts = re.split(r"(\d+)", path.name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]
