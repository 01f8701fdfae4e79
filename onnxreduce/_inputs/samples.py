"""The samples to run a model on: the user's, or generated ones."""

import itertools
import os
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onnx import ModelProto

from onnxreduce._core.errors import InputError
from onnxreduce._core.options import MOST_SAMPLES, Options
from onnxreduce._core.request import Tensors
from onnxreduce._core.words import quoted
from onnxreduce._inputs.declared import required_inputs
from onnxreduce._inputs.fit import Fitter
from onnxreduce._inputs.generate import generate
from onnxreduce._inputs.given import Given, require_size
from onnxreduce._inputs.paths import located, read_paths
from onnxreduce._inputs.profile import check_profile
from onnxreduce._inputs.script import run_loader
from onnxreduce._inputs.shapes import Dimensions

_NO_RANGE = "--val-range has no effect, as the inputs were given."
_Path = str | os.PathLike[str]
Inputs = _Path | Sequence[_Path] | Mapping[str, Any] | Iterable[Mapping[str, Any]] | None


@dataclass(frozen=True)
class Samples:
    feeds: list[Tensors]
    generated: bool
    notes: tuple[str, ...] = ()

    def refusal(self, message: str, kind: type[InputError] = InputError) -> InputError:
        """Where the inputs are our own, they may be the mistake, so the user has to see them."""
        own = "\nThe inputs are random; --inputs gives real ones. " + " ".join(self.notes)
        return kind(message + own.rstrip() if self.generated else message)


def load_samples(model: ModelProto, inputs: Inputs, options: Options) -> Samples:
    if inputs is None and options.data_loader_script is None:
        guesses = Dimensions(model).note_on_guesses(options)
        samples = Samples(generate(model, options), True, (guesses,) if guesses else ())
    else:
        samples = _filled(model, _read(model, inputs, options), options)
    for sample in samples.feeds:
        try:
            check_profile(model, sample, options)
        except InputError as error:
            raise samples.refusal(str(error)) from None
    return samples


def input_paths(inputs: Inputs) -> list[Path]:
    """The user's files and folders that `inputs` names."""
    return [path for word in words_in(inputs) for _, path in located(word)]


def _filled(model: ModelProto, given: list[Tensors], options: Options) -> Samples:
    """With random values for any inputs that are left out, at sizes that go with the others."""
    names = [each.name for each in required_inputs(model)]
    if not (missing := [name for name in names if any(name not in each for each in given)]):
        return Samples(given, generated=False, notes=(_NO_RANGE,) if options.val_range else ())
    feeds = []
    for sample in given:
        shapes = {**(options.input_shapes or {}), **{n: e.shape for n, e in sample.items()}}
        (random,) = generate(model, replace(options, input_shapes=shapes, iterations=1))
        feeds.append(random | sample)
    note = f"No values were given for {quoted(missing)}, so those are random."
    return Samples(feeds, generated=True, notes=(note,))


def _read(model: ModelProto, inputs: Inputs, options: Options) -> list[Tensors]:
    fitter = Fitter(model, options)
    feeds, size = [], 0
    with closing(_given(inputs, list(fitter.inputs), options)) as samples:
        for given in itertools.islice(samples, options.iterations):
            feeds.append(fitter.fit(given))
            size += sum(value.nbytes for value in feeds[-1].values())
            require_size("The samples", size)
            if len(feeds) > MOST_SAMPLES:
                raise InputError(
                    f"There are more than {MOST_SAMPLES:,} samples. "
                    "--iterations N takes the first N."
                )
    if not feeds:
        raise InputError("The inputs hold no sample. Give one, or leave them out for random ones.")
    return feeds


def _given(inputs: Inputs, names: list[str], options: Options) -> Generator[Given, None, None]:
    if options.data_loader_script is not None:
        if inputs is not None:
            raise InputError("Give either --inputs or --data-loader-script, not both.")
        script = options.data_loader_script
        yield from _numbered(run_loader(script), str(script))
    elif words := words_in(inputs):
        yield from read_paths(words, names)
    elif isinstance(inputs, Mapping):
        yield Given("the sample", dict(inputs))
    elif isinstance(inputs, Iterable) and not hasattr(inputs, "shape"):
        yield from _numbered(inputs, "the inputs")
    else:
        raise InputError(
            "The inputs must be a path, a list of paths, a dict from name to array, or an iterable "
            f"of such dicts, not a {type(inputs).__name__}."
        )


def _numbered(samples: Iterable[Any], origin: str) -> Iterator[Given]:
    for number, sample in enumerate(samples, 1):
        if not isinstance(sample, Mapping):
            raise InputError(
                f"Sample {number} of {origin} must be a dict from name to array, "
                f"not a {type(sample).__name__}."
            )
        yield Given(f"sample {number} of {origin}", dict(sample))


def words_in(inputs: Inputs) -> list[str]:
    items = inputs if isinstance(inputs, list | tuple) else [inputs]
    words = [os.fspath(each) for each in items if isinstance(each, str | os.PathLike)]
    return words if len(words) == len(items) else []
