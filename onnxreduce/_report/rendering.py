"""The Jinja templates, and how text from a model is kept from becoming markup or code."""

import functools
import math
from typing import Any

import jinja2

from onnxreduce._core.reasons import reason
from onnxreduce._core.words import count
from onnxreduce._report import wording


def render(template: str, **values: Any) -> str:
    return _environment().get_template(f"{template}.jinja").render(values)


def prepare() -> None:
    """Compile a repro's templates, for which there is time while a search waits for its checks."""
    for template in ("report.html", "report.css", "repro.py", "main.py"):
        _environment().get_template(f"{template}.jinja")


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("onnxreduce._report"),
        autoescape=jinja2.select_autoescape(["html.jinja"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "python": _python,
        "line": wording.line,
        "visible": wording.visible,
        "count": count,
        "reason": reason,
    }
    return environment


def _python(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key!a}: {_python(each)}' for key, each in value.items())}}}"
    return 'float("inf")' if value == math.inf else ascii(value)
