"""What the public functions return."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from onnxreduce._core import routes
from onnxreduce._core.failure import Difference, Failure

Status = Literal["reduced", "partial", "no-local-culprit", "flaky", "passes", "running"]
FixStatus = Literal["fixed", "passes", "extra-outputs", "not-fixed"]
Cause = Literal[
    "runtime-bug",
    "precision-loss",
    "unsupported",
    "model-problem",
    "reference-bug",
    "unknown",
    "passes",
]
NO_FAULT_OF_THE_TARGET = ("precision-loss", "model-problem", "reference-bug")
Outcome = Literal["confirmed", "ruled-out", "untested"]

# A model this small is most likely a test case already.
_MOST_NODES_TO_SHARE_WHOLE = 36
_HEADLINES = {
    "runtime-bug": "Likely a runtime bug",
    "precision-loss": "Expected precision loss",
    "unsupported": "Unsupported by the runtime",
    "model-problem": "A problem in the model",
    "reference-bug": "The reference is wrong",
    "unknown": "Cause not established",
    "passes": "The model does not fail",
}


@dataclass(frozen=True)
class Progress:
    """How far a run is, for the `progress` function."""

    phase: str
    nodes: int
    original_nodes: int
    checks: int
    seconds: float
    failure: Failure | None = None
    """The whole model's failure, once the first check has found it."""
    hint: str = ""
    """What would make the run faster, if anything would."""


@dataclass(frozen=True)
class ConvertedPlace:
    nodes: tuple[str, ...]
    tensor: str
    """The float model's, for which these nodes' result stands."""
    local_error: float
    output_error: float
    """What the local error alone does to the float model's output."""


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """The model against the float model. Errors are relative, and None where a run failed."""

    matched: int
    tensors: int
    error: float | None
    """Of the target's outputs."""
    conversion_error: float | None
    """Of the outputs that ONNX defines for the converted model."""
    runtime_error: float | None
    """Of the first against the second."""
    is_harmful: bool
    """The conversion is to blame for more than is ordinary."""
    places: tuple[ConvertedPlace, ...] = ()
    """The worst come first."""


@dataclass(frozen=True, kw_only=True)
class CheckResult:
    """Whether the model fails, and each output's error."""

    failures: tuple[Failure, ...]
    """The most telling comes first. Empty if the runtimes agree."""
    differences: dict[str, Difference]
    """By output, for those that could be compared, whether they pass or not."""
    attempts: int
    environment: dict[str, Any]
    notes: tuple[str, ...] = ()
    conversion: Conversion | None = None
    score: float | None = None
    """With `metric`: that of all samples together."""

    @property
    def fails(self) -> bool:
        return bool(self.failures)


@dataclass(frozen=True)
class Experiment:
    name: str
    """A stable identifier, such as "tf32"."""
    question: str
    outcome: Outcome
    evidence: str
    data: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Workaround:
    description: str
    verified: bool | None
    """Whether the original model passes with it; None if that could not be tried."""
    file: str | None = None


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """Why the model fails, with the experiments and any workarounds."""

    verdict: Cause
    summary: str
    experiments: tuple[Experiment, ...] = ()
    workarounds: tuple[Workaround, ...] = ()
    fusions: tuple[tuple[str, ...], ...] = ()
    """The names of the nodes that the target merges, group by group."""

    @property
    def headline(self) -> str:
        return _HEADLINES[self.verdict]

    @property
    def switches(self) -> tuple[str, ...]:
        """Of a bug in TensorRT: the fewest switches of its compiler that cure it, if any do."""
        found = (each.data for each in self.experiments if each.name == routes.EXPERIMENT)
        return tuple(next(found, {}).get("switches", ())) if self.verdict == "runtime-bug" else ()


@dataclass(frozen=True)
class ReproNode:
    name: str
    op_type: str
    position: int | None
    """Its index in the original's main graph, if it stood there."""
    exported_from: str = ""
    """Its module and source line, if the exporter left them. No JSON or bundle holds this."""


@dataclass(frozen=True)
class HistoryStep:
    phase: str
    nodes: int
    checks: int


@dataclass(frozen=True)
class OtherFailure:
    """A different failure met on the way. It was set aside, and is not verified."""

    failure: Failure
    nodes: int
    file: str | None


@dataclass(frozen=True)
class OtherSite:
    """Another place in the original with the repro's operators, attributes and connections."""

    nodes: tuple[str, ...]
    wrong: bool | None
    """Whether the target gets it wrong there too; None if that was not tested."""


@dataclass(frozen=True)
class AttributionEvidence:
    summary: str
    explained_share: float | None = None
    """Of a wrong output's error, by the repro's nodes and the other sites that are wrong."""
    other_sites: tuple[OtherSite, ...] = ()


@dataclass(frozen=True)
class Release:
    """What a repro does on one release."""

    version: str
    """Empty for a Python whose runtime did not start."""
    fails: bool | None
    """None if it was skipped, for this `reason`."""
    reason: str = ""
    detail: str = ""

    @property
    def outcome(self) -> str:
        return {True: "fails", False: "passes", None: f"skipped: {self.reason}"}[self.fails]


@dataclass(frozen=True)
class Releases:
    runtime: str
    rows: tuple[Release, ...]
    last_good: str | None = None
    first_bad: str | None = None
    first_fixed: str | None = None


@dataclass(frozen=True, kw_only=True)
class Result:
    """What `reduce` found: the repro, its evidence and its diagnosis."""

    status: Status
    directory: Path
    model: str
    original_nodes: int
    environment: dict[str, Any]
    options: dict[str, Any]
    """The options that differ from their defaults, as plain data with no local paths."""
    original_failure: Failure | None = None
    failure: Failure | None = None
    appearance: str = ""
    """What the repro's wrong values look like, where a pattern fits them."""
    stand_in: str = ""
    """What gave the repro's right outputs, if the reference lacks a kernel for it."""
    verified: bool = False
    """The written files showed the failure in fresh processes."""
    minimal: bool = False
    """No single node can be removed without losing the failure, and each removal was checked."""
    attribution: Literal["confirmed", "inconclusive"] | None = None
    """Whether the repro was shown to cause the original's failure. None if there is no culprit,
    or if every node of the model is needed."""
    attribution_evidence: AttributionEvidence | None = None
    fault: str = ""
    """Equal for repros of the same fault, in any model and any run."""
    nodes: tuple[ReproNode, ...] = ()
    repro_bytes: int = 0
    profile: dict[str, list[list[int]]] = field(default_factory=dict)
    """The repro's min, opt and max shapes, for inputs whose shape has a range."""
    needless_settings: tuple[str, ...] = ()
    """The `options` that the repro fails without, and that its script and commands leave out."""
    needs_timing_cache: bool = False
    """Without the timing.cache beside it, the repro does not fail in every build."""
    timing_cache_is_editable: bool = False
    """That file was made with EDITABLE_TIMING_CACHE, and has to be read with it."""
    failed_builds: int = 0
    builds: int = 0
    checks: int = 0
    resumed_checks: int = 0
    work: float = 0.0
    """The nodes of all candidates that the search built, in whole models."""
    seconds: float = 0.0
    seconds_to_repro: float = 0.0
    """Until the repro was verified; the rest went to the diagnosis."""
    history: tuple[HistoryStep, ...] = ()
    other_failures: tuple[OtherFailure, ...] = ()
    diagnosis: Diagnosis | None = None
    notes: tuple[str, ...] = ()
    unfinished: tuple[str, ...] = ()
    """What a stop cut short: "search", "anonymize", "further-faults" or "diagnosis"."""
    anonymization: dict[str, Any] | None = None
    conversion: Conversion | None = None
    """With `reference_model`."""
    further: tuple[Result, ...] = ()
    """With `all_faults`, the results for the other distinct faults."""

    @property
    def blames_conversion(self) -> bool:
        return self.conversion is not None and self.conversion.is_harmful

    @property
    def stays_whole(self) -> bool:
        """Whether the repro is the user's model, and no small one. It then gets no bundle."""
        # The search for a further fault starts from all but the nodes that are cut out.
        start = self.history[0].nodes if self.history else self.original_nodes
        is_whole = len(self.nodes) >= start > _MOST_NODES_TO_SHARE_WHOLE
        return self.status == "no-local-culprit" or (self.status == "partial" and is_whole)

    @property
    def repro(self) -> Path | None:
        return self.directory / "repro.onnx" if self.verified else None


@dataclass(frozen=True, kw_only=True)
class Cost:
    """Of the nodes that a lowering replaced, and of those in their place."""

    nodes_before: int
    nodes_after: int
    weight_bytes_before: int
    weight_bytes_after: int
    tensor_bytes_before: int | None = None
    tensor_bytes_after: int | None = None
    """The largest tensor that they read or write, at the largest shapes. None if not measured."""


@dataclass(frozen=True, kw_only=True)
class AppliedChange:
    remedy: str
    """A stable identifier, such as "neg-barrier"."""
    description: str
    why: str
    nodes: tuple[str, ...]
    is_last_resort: bool
    """A setting or an extra output, so the application has to change too."""
    cost: Cost | None = None
    """For a lowering."""


@dataclass(frozen=True, kw_only=True)
class Blocker:
    """What no remedy got past."""

    operator: str
    """Empty if no nodes were found to be the cause."""
    reason: str
    count: int
    nodes: tuple[str, ...]
    """One for each place."""
    hint: str
    declined: tuple[str, ...] = ()
    """The remedies for these operators that did not apply, each with the reason."""
    repro: Path | None = None


@dataclass(frozen=True, kw_only=True)
class HeldBack:
    """The samples that the search did not see, by their numbers from 1."""

    samples: tuple[int, ...]
    error: float | None
    score: float | None = None
    failed: tuple[int, ...] = ()
    """These did not pass at first, and then joined the search. They are not among `samples`."""


@dataclass(frozen=True)
class FurtherInput:
    """An input that was derived from the first sample, and how the result fared on it."""

    description: str
    outcome: Literal["passes", "mended", "set-aside", "not-tried"]
    """With "mended", it failed at first, and passes now."""
    reason: str = ""


@dataclass(frozen=True)
class BuildRoute:
    """Switches of TensorRT's compiler with which the original passes as it is."""

    route: str
    description: str
    """How to build with it."""
    ms: float | None = None


@dataclass(frozen=True, kw_only=True)
class FixResult:
    """What `fix` changed, and whether the model now passes."""

    status: FixStatus
    directory: Path
    model: str
    original_nodes: int
    environment: dict[str, Any]
    options: dict[str, Any]
    file: Path | None = None
    """fixed.onnx; extra_outputs.onnx, which passes only with more outputs; or the best so far."""
    changes: tuple[AppliedChange, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)
    """Those that the build needs beside the `options`."""
    build_command: str = ""
    """The trtexec line that builds a passing `file` as it was tested, if one line can say that."""
    minimal: bool = False
    """Each change was seen to be needed, or is for inputs that the samples do not cover."""
    failure: Failure | None = None
    """The original's; with `convert`, that of a conversion with no changes."""
    error_before: float | None = None
    error_after: float | None = None
    """The largest relative L2 error of any output on any sample, if values were compared."""
    score_before: float | None = None
    score_after: float | None = None
    """With `metric`: that of all samples together."""
    quantised_before: float | None = None
    quantised_after: float | None = None
    """For a model with Q/DQ nodes: the share of multiplications that have quantised operands."""
    samples: int = 0
    held_back: HeldBack | None = None
    further_inputs: tuple[FurtherInput, ...] = ()
    original_ms: float | None = None
    fixed_ms: float | None = None
    build_route: BuildRoute | None = None
    """What would do in place of the `changes`."""
    fp32_nodes: tuple[str, ...] = ()
    blockers: tuple[Blocker, ...] = ()
    complete: bool = True
    """With the nodes of the `blockers` cut out, the rest passes."""
    faults: tuple[Result, ...] = ()
    """The repros that were made on the way."""
    checks: int = 0
    seconds: float = 0.0
    notes: tuple[str, ...] = ()
    is_cut_short: bool = False

    @property
    def passes(self) -> bool:
        """Whether it can ship with the build and the application as they are."""
        return self.status in ("fixed", "passes") and not self.needs_settings

    @property
    def needs_settings(self) -> bool:
        """Whether fixed.onnx passes only if its build gets the `settings`."""
        return self.status == "fixed" and bool(self.settings)
