"""The commands that show the failure with NVIDIA's own tools, run in an unzipped bundle."""

from onnxreduce._core.patterns import spelled_out
from onnxreduce._core.settings import ORT, TRT
from onnxreduce._report.command_line import Inexpressible, ReproCommand, with_every_switch
from onnxreduce._report.finding import Finding
from onnxreduce._report.polygraphy import polygraphy_command
from onnxreduce._report.trtexec import trtexec_command, trtexec_of, with_the_parsers_layers
from onnxreduce._run.layer_settings import LAYER_SETTINGS, layer_names


def commands(finding: Finding) -> list[ReproCommand]:
    steps = [_script(finding)]
    side = finding.side
    if side is None or side.runtime not in (TRT, ORT):
        return steps
    side = with_every_switch(side, finding.traits)
    for setting in LAYER_SETTINGS:
        if types := getattr(side.settings, setting):
            # Polygraphy knows no pattern, and trtexec before 10 none but a lone *.
            side = side.having(**{setting: spelled_out(types, layer_names(finding.case))})
    side = with_the_parsers_layers(side, finding.evidence.details)
    tools = {"Polygraphy": polygraphy_command}
    if side.runtime == TRT:
        tools[trtexec_of(finding)] = trtexec_command
    for tool, make in tools.items():
        try:
            steps.append(make(tool, finding, side))
        except Inexpressible as reason:
            steps.append(ReproCommand(tool, "", f"There is no command, because {reason}."))
    return steps


def _script(finding: Finding) -> ReproCommand:
    remark = (
        "The script exits with 1 if the failure occurs, 0 if it is fixed, and 2 if it cannot run."
    )
    if finding.side is not None:
        return ReproCommand("repro.py", "python repro.py", remark)
    is_function = finding.result.options["check"] == "<function>"
    check = "check.py:fails" if is_function else "python check.py {model} {inputs}"
    remark = f"The bundle does not include your check command, so pass it yourself. {remark}"
    return ReproCommand("repro.py", f"python repro.py {check}", remark)
