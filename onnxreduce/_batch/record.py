"""What is known of one job of a batch."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from onnxreduce._core.failure import Failure
from onnxreduce._core.reasons import reason
from onnxreduce._core.words import crash, duration
from onnxreduce._run.folder import has_all_results

# Options that describe one model or the time for it, and not how it is built and judged.
_OF_ONE_MODEL = frozenset(
    """input_shapes min_shapes opt_shapes max_shapes min_values max_values val_range seed iterations
    data_loader_script fill_inputs expected reference_model outputs ignore_padding freeze max_time
    timeout""".split()  # noqa: SIM905
)
# In the order in which jobs are listed: what needs attention comes first.
LABELS = {
    "running": "running",
    "not-fixed": "not fixed",
    "extra-outputs": "needs extra outputs",
    "needs-settings": "needs build settings",
    "reduced": "reduced",
    "partial": "partly reduced",
    "fails": "not yet reduced",
    "no-local-culprit": "rounding only",
    "flaky": "flaky",
    "bad-model": "bad model",
    "error": "error",
    "out-of-time": "out of time",
    "waiting": "waiting",
    "fixed": "fixed",
    "passes": "passed",
}


@dataclass(frozen=True, kw_only=True)
class Repro:
    job: str
    fault: str
    directory: str
    """Relative to the batch's folder."""
    failure: Failure
    operators: list[str]
    nodes: int
    bytes: int
    minimal: bool
    runtime: str
    verdict: str = ""
    headline: str = ""
    switches: tuple[str, ...] = ()
    """Those of TensorRT's compiler that cure it."""
    reduced_from: str = ""
    """The job that it was reduced from, if `job` only has a copy."""
    has_bundle: bool = True

    @property
    def file(self) -> str:
        """The one to point a reader to."""
        return f"{self.directory}/{'bundle.zip' if self.has_bundle else 'report.html'}"

    @property
    def has_lasting_id(self) -> bool:
        """Any other id depends on how far the search got."""
        return self.minimal or self.failure.kind == "error"


@dataclass(frozen=True, kw_only=True)
class Record:
    """What is known of one job."""

    name: str
    model: str
    directory: str
    options: dict[str, Any]
    state: str = "waiting"
    """A key of `LABELS`."""
    finished: bool = False
    """Running the batch again would skip it."""
    failure: Failure | None = None
    """How the whole model fails."""
    error: str = ""
    original_nodes: int | None = None
    repros: list[Repro] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    seconds: float = 0.0
    progress: str = ""
    """What it is doing, while it runs."""
    files: list[str] = field(default_factory=list)
    fingerprint: str = ""
    check_seconds: float = 0.0
    """What the slowest check of the whole model took, or had taken when it was stopped."""
    operators: tuple[str, ...] = ()
    """Those of a model that fails."""
    wrong_outputs: int = 0
    """How many, leaving out those that rounding explains."""
    environment: dict[str, str] = field(default_factory=dict)
    """The runtimes and the machine that checked it."""

    @property
    def setup(self) -> dict[str, Any]:
        """The options that it may well share with other models."""
        return {name: each for name, each in self.options.items() if name not in _OF_ONE_MODEL}

    @property
    def shown_state(self) -> str:
        return "running" if self.progress else self.state

    @property
    def label(self) -> str:
        return LABELS[self.shown_state]

    @property
    def detail(self) -> str:
        return self.progress or self.error or (title(self.failure) if self.failure else "")

    @property
    def size(self) -> str:
        whole = "" if self.original_nodes is None else f"{self.original_nodes:,}"
        return f"{whole} to {self.repros[0].nodes:,}" if self.repros else whole

    @property
    def time(self) -> str:
        return duration(self.seconds)

    @property
    def is_failing(self) -> bool:
        is_left = self.state in ("not-fixed", "extra-outputs", "needs-settings")
        return is_left or (self.failure is not None and self.state != "fixed")

    @property
    def has_work_left(self) -> bool:
        return not self.finished and not self.error

    def reopened(self) -> Record:
        """The record as unfinished and without its repros, whose files are being replaced."""
        state = "fails" if self.failure else "waiting"
        return replace(self, state=state, finished=False, repros=[])

    def as_on_disk(self, batch: Path) -> Record:
        """The record, reopened if any of the job's results is gone."""
        return self if has_all_results(batch / self.directory) else self.reopened()


def title(failure: Failure) -> str:
    """One line for a failure. An error gets its message, since its signature lacks the names."""
    if failure.kind == "crash":
        return f"crash in {failure.stage}: {crash(failure.message)}"
    if failure.kind != "error":
        return failure.signature
    return f"error in {failure.stage}: {reason(failure.message)}"
