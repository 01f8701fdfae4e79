"""A model and the target that built it, as someone else has to set that target up."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from onnxreduce._core import routes
from onnxreduce._core.settings import TRT
from onnxreduce._core.side import Side
from onnxreduce._graph.case import Case
from onnxreduce._run.layer_settings import suited_to


@dataclass(frozen=True, kw_only=True)
class TargetSetup:
    """What a command line needs to make the same build."""

    case: Case
    target_side: Side | None
    """None under a check of the user's own."""
    target: Mapping[str, Any]
    """The runtime's version and defaults, as the reports list them."""
    traits: Mapping[str, Any] = field(default_factory=dict)
    """What the target's runner said that it can do."""

    @property
    def is_rtx(self) -> bool:
        return self.target.get("package") == "tensorrt_rtx"

    @property
    def before_tensorrt_10(self) -> bool:
        return self.target.get("package") == "tensorrt" and self.target["version"][:2] == "8."

    @property
    def needs_a_run(self) -> bool:
        """Whether the engine has to be run, and not only built."""
        return False

    @property
    def side(self) -> Side | None:
        """The target, with what it took from the environment."""
        side = self.target_side
        if side is None:
            return None
        is_overridden = (side.settings.tf32 or self.is_rtx) and not self.target["tf32"]
        override = [("NVIDIA_TF32_OVERRIDE", "0")] if is_overridden and side.runtime == TRT else []
        override += (
            [(routes.VARIABLE, self.target["switches"])] if "switches" in self.target else []
        )
        return suited_to(self.case, side).having(
            environment=(*override, *side.settings.environment),
            tensorrt_package=self.target.get("package"),
            build_only=False,
            threads=0,
        )

    @property
    def variables(self) -> dict[str, str]:
        """The environment variables that the build had."""
        return dict(self.side.settings.environment) if self.side else {}
