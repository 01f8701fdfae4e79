"""What must be the same for an earlier run's checks to count for this one."""

import hashlib
import json
import os
import uuid
from pathlib import Path

from onnxreduce._core import files
from onnxreduce._core.options import Options, metric_script
from onnxreduce._core.settings import PATH_SETTINGS, paths_in
from onnxreduce._judge.users_check import programs_of
from onnxreduce._session.session import Session

# These change how much is done, and never what a check says.
EFFORT_OPTIONS = frozenset(
    {"jobs", "gpus", "max_time", "repeats", "all_faults", "keep_values", "diagnose", "anonymize"}
)
# The release that last changed what a check says. Journals from then on stay good.
_CHECKS_SINCE = "0.1.0"
# Later options count only where they are given, so adding one leaves stored fingerprints good.
_ALWAYS_COUNTED = frozenset(
    """target provider reference_provider atol rtol check_error_stat min_cosine input_shapes seed
    val_range iterations data_loader_script tensorrt_package tf32 fp16 bf16 int8 strongly_typed
    opt_level workspace min_shapes opt_shapes max_shapes plugins build_only check fail_regex
    fail_code ignore_fail_code timeout""".split()  # noqa: SIM905
)


def fingerprint(session: Session) -> str:
    options = session.options
    names = _ALWAYS_COUNTED.union(options.portable()) - EFFORT_OPTIONS
    settings = {name: getattr(options, name) for name in names}
    # What a function depends on cannot be known, so its answers are never reused.
    settings |= {name: uuid.uuid4().hex for name, value in settings.items() if callable(value)}
    parts = {
        # The samples at other sizes follow from the first.
        "cases": [case.key for case in session.cases[: len(session.samples.feeds)]],
        "weights": session.weights_digest,
        "settings": settings,
        "programs": [files.digest(path) for path in programs(options)],
        "environment": session.environment | {"onnxreduce": _CHECKS_SINCE},
        # The verdicts on changed models, which `fix` journals, rest on this too.
        **session.judge.reference.identity,
    }
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


def programs(options: Options) -> list[Path]:
    """The files that settings name, such as plugins, and the check's own."""
    paths = [Path(each) for name in PATH_SETTINGS for each in paths_in(getattr(options, name))]
    paths += programs_of(options)
    paths += [Path(script[0])] if (script := metric_script(options.metric)) else []
    return [path for path in paths if os.path.isfile(path)]
