"""Reports of stated results, for what no runtime here can be made to do."""

import os
import shlex
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from onnxreduce._core.results import HistoryStep, ReproNode, Result
from onnxreduce._core.settings import Settings
from onnxreduce._core.side import Side
from onnxreduce._core.trial import Observation
from onnxreduce._graph import protos
from onnxreduce._graph.case import Case
from onnxreduce._judge.criterion import Criterion, compare
from onnxreduce._judge.verdict import Evidence
from onnxreduce._report import write
from onnxreduce._report.finding import Finding
from tests.helpers import parsed

ORT = {
    "runtime": "ONNX Runtime",
    "version": "1.32.0",
    "provider": "CPUExecutionProvider",
    "distributions": ["onnxruntime"],
    "tf32": False,
}
LIMITS = Criterion(0.005, 0.02)


def tensorrt(version, package="tensorrt", **details):
    return {
        "runtime": "TensorRT-RTX" if package == "tensorrt_rtx" else "TensorRT",
        "package": package,
        "version": version,
        "strongly_typed": package == "tensorrt_rtx" or version.startswith("11."),
        "tf32": True,
        "gpu": "NVIDIA L4",
        "cuda": "12.8",
        **details,
    }


RTX = tensorrt("1.4.0.76", "tensorrt_rtx")


def negation(**inputs):
    return parsed("g (float[N,3] x) => (float[N,3] y) { [neg] y = Neg(x) }", **inputs)


def chain(nodes, inputs=1):
    declared = ", ".join(f"float[N,3] a_long_name_for_input_{index}" for index in range(inputs))
    steps = (f"t{i + 1} = Add(t{i}, a_long_name_for_input_{i % inputs})" for i in range(nodes))
    body = f"t0 = Neg(a_long_name_for_input_0) {' '.join(steps)} y = Neg(t{nodes})"
    return parsed(f"g ({declared}) => (float[N,3] y) {{ {body} }}")


def hostile(text):
    """The negation, with `text` after each name."""
    network = negation()
    graph = network.model.graph
    graph.node[0].name += text
    graph.input[0].name = graph.node[0].input[0] = f"x{text}"
    graph.output[0].name = graph.node[0].output[0] = f"y{text}"
    return replace(network, inputs={f"x{text}": network.inputs["x"]})


def publish(
    folder,
    network=None,
    *,
    target=ORT,
    settings=None,
    expected=None,
    actual=None,
    failure=None,
    criterion=LIMITS,
    profile=None,
    log="",
    traits=None,
    **fields,
):
    """Unless told otherwise, the target has returned x where -x was due."""
    network = network or negation()
    case = Case(network.model, network.inputs, profile or {})
    if failure is None:
        first, output = next(iter(network.inputs.values()), None), case.model.graph.output[0].name
        expected = expected or {output: -first}
        actual = actual or {output: first}
        name = next(iter(expected))
        failure = compare(name, expected[name], actual[name], criterion)
    nodes = [ReproNode(n.name, n.op_type, i) for i, n in enumerate(protos.all_nodes(case.model))]
    environment = {"onnxreduce": "0.1.0", "onnx": "1.20.0", "target": target, "reference": ORT}
    environment |= {"os": "Ubuntu 24.04", "architecture": "x86_64", "python": "3.12.3"}
    result = Result(
        status="reduced",
        directory=Path(folder),
        model="model.onnx",
        original_nodes=len(nodes),
        environment=environment | {"container": None, "driver": "570.86"},
        options={} if "package" in target else {"target": "onnxruntime"},
        failure=failure,
        verified=True,
        minimal=True,
        nodes=tuple(nodes),
        failed_builds=2,
        builds=2,
        history=(HistoryStep("first check", len(nodes), 1),),
    )
    criteria = {} if failure.output is None else {failure.output: criterion}
    runtime = "tensorrt" if "package" in target else "onnxruntime"
    side = Side(runtime, Settings(**settings or {}))
    finding = Finding(
        result=replace(result, **fields),
        draft=Path(folder),
        case=case,
        scratch=Path(folder) / ".scratch",
        original=case,
        evidence=Evidence(
            Observation((failure,)), expected or {}, actual or {}, log, criteria=criteria
        ),
        target_side=None if "check" in fields.get("options", ()) else side,
        baseline=Side("onnxruntime", Settings(opt_level=0), role="reference"),
        traits=traits or {},
    )
    Path(folder).mkdir(exist_ok=True)
    write.repro(Path(folder), case, finding.scratch)
    return write.reports(finding)


def unzip(folder, to):
    with zipfile.ZipFile(Path(folder) / "bundle.zip") as archive:
        archive.extractall(to)
    return Path(to)


def read(folder, name="report.md"):
    return (Path(folder) / name).read_text(encoding="utf-8")


def printed(folder, tool):
    """The tool's command as report.md prints it, or None."""
    blocks = [each.split("\n```")[0] for each in read(folder).split("```sh\n")[1:]]
    return next((each for each in blocks if f" {tool} " in f" {each}"), None)


def run_polygraphy(folder):
    # Polygraphy may be importable, yet not on the PATH.
    launcher = Path(folder) / "bin" / "polygraphy"
    launcher.parent.mkdir(exist_ok=True)
    code = "import sys; from polygraphy.tools import main; sys.exit(main())"
    launcher.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-c", code])} "$@"\n')
    launcher.chmod(0o755)
    path = os.pathsep.join([str(launcher.parent), os.environ["PATH"]])
    return _run(["sh", "-c", printed(folder, "polygraphy")], folder, PATH=path)


def run_script(folder, *arguments, **variables):
    """From another folder, as it must work from any."""
    script = Path(folder) / "repro.py"
    return _run([sys.executable, script, *map(str, arguments)], Path(folder).parent, **variables)


def swap_in(folder, network):
    network.save(folder, "repro")[1].replace(Path(folder) / "inputs.npz")


def outputs(**values):
    return {name: np.asarray(value, np.float32) for name, value in values.items()}


def _run(command, folder, **variables):
    done = subprocess.run(
        command,
        cwd=folder,
        env={**os.environ, **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    print(done.stdout[-4000:])
    return done
