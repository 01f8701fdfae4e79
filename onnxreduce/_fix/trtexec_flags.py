"""What to tell trtexec: the line that builds a fixed model, and which layers stay in FP32."""

from collections.abc import Set

from onnxreduce._fix.plan import Build
from onnxreduce._report.target_setup import TargetSetup
from onnxreduce._report.trtexec import build_command, trtexec_settings, with_the_parsers_layers
from onnxreduce._run.layer_settings import fp32_pins
from onnxreduce._session.session import Session


def trtexec_line(session: Session, fixed: Build, file: str) -> str:
    sides = session.sides
    if not sides.is_tensorrt:
        return ""
    side, details = sides.target.having(**fixed.settings), sides.target_details
    setup = TargetSetup(case=fixed.case, target_side=side, target=details, traits=sides.traits)
    return build_command(setup, file)


def trtexec_flags(session: Session, fixed: Build, block_list: Set[str]) -> list[str]:
    """For the fixed model if its build has pins, and else for a weakly typed build of the original.

    There are none for a TensorRT that has only strong typing.
    """
    sides, (case, settings) = session.sides, fixed
    if not sides.traits.get("has_weak_typing"):
        return []
    if "layer_precisions" not in settings:
        case, own = session.cases[0], sides.target.settings
        lower = session.options.convert or ("bf16" if own.bf16 else "fp16")
        settings = {**fp32_pins(case, block_list, own), lower: True, "strongly_typed": False}
    side = sides.target.having(**settings)
    with session.scheduler.budget.overtime():
        parsed = sides.run(case, side.having(stop_after="parse"))
    if "layer_types" not in parsed.details:
        return []
    side = with_the_parsers_layers(side, parsed.details)
    names = ("fp16", "bf16", "precision_constraints", "layer_precisions", "layer_output_types")
    return trtexec_settings({name: getattr(side.settings, name) for name in names})
