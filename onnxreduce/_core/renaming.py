"""Other names for the model's tensors and nodes, in sentences that we wrote."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from onnxreduce._core.results import Diagnosis


def mentioned(text: str, names: Mapping[str, str] | set[str]) -> list[str]:
    """In the order of the text. Our sentences always quote a name, as `repr` does."""
    return sorted((each for each in names if repr(each) in text), key=lambda e: text.find(repr(e)))


def in_text(text: str, names: Mapping[str, str]) -> str:
    new = {repr(old): repr(names[old]) for old in mentioned(text, names)}
    # All at once, since a new name may equal another old one.
    pattern = "|".join(map(re.escape, sorted(new, key=len, reverse=True)))
    return re.sub(pattern, lambda match: new[match[0]], text) if new else text


def in_diagnosis(found: Diagnosis, names: Mapping[str, str]) -> Diagnosis:
    return replace(
        found,
        summary=in_text(found.summary, names),
        experiments=tuple(
            replace(each, evidence=in_text(each.evidence, names), data=_in_data(each.data, names))
            for each in found.experiments
        ),
        workarounds=tuple(
            replace(each, description=in_text(each.description, names))
            for each in found.workarounds
        ),
        fusions=_in_data(found.fusions, names),
    )


def _in_data(value: Any, names: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _in_data(each, names) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_in_data(each, names) for each in value)
    return names.get(value, value) if isinstance(value, str) else value
