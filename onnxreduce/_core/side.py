"""The runtimes, and a side: one of them, with its settings and the Python that hosts it."""

from __future__ import annotations

from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from onnxreduce._core.settings import ROWS, TRT, TRT_PROVIDER, Settings, short_provider

# Each has the module of its name, with underscores, in `_runners`. The first is the default.
TARGETS = ("tensorrt", "onnxruntime", "onnx-reference")


@dataclass(frozen=True)
class Side:
    """One way to run a model. The target, the baseline and the recorder are each a side."""

    runtime: str
    settings: Settings = field(default_factory=Settings)
    python: tuple[str, ...] = ()
    """The command that starts its Python. With none, that is our own."""
    role: Literal["target", "reference"] = "target"
    """A reference never shares a process with a target, which might corrupt it."""

    @property
    def runner(self) -> str:
        return self.runtime.replace("-", "_")

    @property
    def python_flag(self) -> str:
        return f"--{self.role}-python"

    @property
    def uses_gpu(self) -> bool:
        return self.runtime == TRT or self.settings.provider != "cpu"

    @property
    def kinds(self) -> tuple[str, ...]:
        """The keys of `Row.applied` that concern it."""
        is_provided = short_provider(self.settings.provider) == "tensorrt"
        return (self.runtime, TRT_PROVIDER) if is_provided else (self.runtime,)

    @property
    def action(self) -> str:
        if self.settings.build_only or self.settings.stop_after:
            return "build"
        if self.settings.timed:
            return "time"
        return "inspect" if self.settings.inspect else "run"

    @property
    def pool(self) -> object:
        """Equal for sides that can use the same worker processes."""
        fixed = (getattr(self.settings, name) for name, row in ROWS.items() if row.own_process)
        return self.role, self.runtime, self.python, *fixed

    def having(self, **settings: Any) -> Side:
        return replace(self, settings=replace(self.settings, **settings))

    def runner_settings(self) -> dict[str, Any]:
        """The settings as plain data, in the words of the runtime's own API."""
        settings: dict[str, Any] = {}
        for setting in fields(self.settings):
            value, apply = getattr(self.settings, setting.name), ROWS[setting.name].applied
            for kind in (each for each in self.kinds if each in apply and value != setting.default):
                for key, each in apply[kind](value).items():
                    settings[key] = settings.get(key, {}) | each if isinstance(each, dict) else each
        return settings


EVALUATOR = Side("onnx-reference", role="reference")
# What stands in for ONNX Runtime where it lacks a kernel.
IN_FP32, ON_THE_EVALUATOR = "ONNX Runtime with FP64 computed in FP32", "onnx.reference"
