"""A repro, replayed on one release after another."""

import functools
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from threading import Event
from typing import Any

from packaging.version import Version

import onnxreduce
from onnxreduce._bisect import search
from onnxreduce._bisect.environments import Environments
from onnxreduce._core.budget import Budget
from onnxreduce._core.errors import InputError, OtherTactics, SetupError, Stopped, disk_errors
from onnxreduce._core.failure import BUILD_STAGES, Failure
from onnxreduce._core.results import Release, Releases
from onnxreduce._core.settings import flag_of
from onnxreduce._report import unpack

# A report names a runtime, and only this table says what is installed for it.
_PACKAGES = {"TensorRT": "tensorrt", "TensorRT-RTX": "tensorrt-rtx", "ONNX Runtime": "onnxruntime"}
_KEEP_THE_REPRO = frozenset(
    """build_only gpus jobs plugins provider reference_python repeats timeout timing_cache
    tensorrt_package""".split()  # noqa: SIM905
)


class Replays:
    """Tries a model, or the repro in a folder or a bundle, and tells `say` of each step."""

    def __init__(
        self, path: Path, options: Mapping[str, Any], stop: Event, say: Callable[[str], None]
    ) -> None:
        """`options` are those of `check`, but `max_time` is for all releases together."""
        self._path, self._options, self._stop, self._say = path, dict(options), stop, say
        self._budget = Budget(self._options.pop("max_time", None), stop)
        self._tried: list[Release] = []
        self.is_model = path.suffix.lower() == ".onnx"
        self._failure, target = self._from_a_check() if self.is_model else self._from_the_report()
        with unpack.undamaged(path):
            self._runtime = target["runtime"]
            if self._runtime not in _PACKAGES:
                raise InputError(f"bisect knows only the releases of {', '.join(_PACKAGES)}.")
            self._recorded = Version(target["version"])
            on_cpu = target.get("provider", "CPU").startswith("CPU")
        package = _PACKAGES[self._runtime]
        if package != "onnxruntime":
            self._options.setdefault("tensorrt_package", package.replace("-", "_"))
        elif not on_cpu:
            package = "onnxruntime-gpu"
        if self._failure.stage in BUILD_STAGES and not self.is_model:
            self._options["build_only"] = True
        self._environments = Environments(package, self._budget)

    def _from_a_check(self) -> tuple[Failure, Any]:
        result = onnxreduce.check(self._path, stop=self._stop, **self._options)
        self._options.pop("target_python", None)
        if not result.fails or (result.conversion and result.conversion.is_harmful):
            raise InputError(
                "The runtime does not fail on this model, so there is nothing to find."
            )
        return result.failures[0], result.environment["target"]

    def _from_the_report(self) -> tuple[Failure, Any]:
        path = self._path
        if name := min(self._options.keys() - _KEEP_THE_REPRO, default=""):
            raise InputError(
                f"With {flag_of(name)}, the table would not be of the repro as its report has it. "
                "Leave it out. --python names Pythons, and verify tries other flags."
            )
        with disk_errors(), tempfile.TemporaryDirectory(prefix="onnxreduce-") as temporary:
            report = unpack.read_report(unpack.folder_of(path, Path(temporary)), path)
        with unpack.undamaged(path):
            if unpack.blames_conversion(report):
                raise InputError("This repro is of a conversion's damage, which no release fixes.")
            failure = Failure.from_json(report["failure"])
            if self._options.get("build_only") and failure.stage not in BUILD_STAGES:
                raise InputError(
                    "This failure shows only when the model runs. Leave --build-only out."
                )
            return failure, report["environment"]["target"]

    def run(self, releases: Sequence[str], pythons: Sequence[str]) -> Releases:
        """With neither, it searches all that the index offers. A stop keeps what was found."""
        try:
            with disk_errors():
                for python in pythons:
                    self._add(self._replay(python, None))
                if releases or not pythons:
                    self._from_the_index(releases)
        except Stopped as reason:
            if not self._tried:
                raise Stopped(f"Stopped ({reason}) before any release had been tried.") from None
            self._say(f"Stopped ({reason}), so there may be more releases to try.")
        return search.concluded(self._runtime, self._recorded, self._tried)

    def _from_the_index(self, names: Sequence[str]) -> None:
        environments, wanted = self._environments, [_version(each) for each in names]
        offered = environments.offered()
        chosen = {each: _newest_like(each, offered) for each in wanted}
        for version in (each for each, match in chosen.items() if match is None):
            self._add(Release(str(version), None, "the index does not offer it"))
        versions = sorted({*filter(None, chosen.values())}) if names else offered
        if missing := [str(each) for each in versions if not environments.has(each)]:
            verb = "will download" if names else "may download some of"
            packages = f"{environments.package} {', '.join(missing)}"
            what = f"{packages}, each with NumPy and what else it needs"
            size = " A release can take gigabytes." if "Tensor" in self._runtime else ""
            self._say(f"This {verb} {what}, into {environments.folder}.{size}")
        fails = functools.cache(self._fails)
        if not names:
            search.explore(versions, self._recorded, fails)
        for version in versions if names else ():
            fails(version)

    def _fails(self, version: Version) -> bool | None:
        if not self._environments.has(version):
            self._say(f"Installing {self._environments.package} {version}.")
        try:
            python = self._environments.python_with(version)
        except SetupError as error:
            return self._add(Release(str(version), None, "it cannot be installed here", str(error)))
        return self._add(self._replay(python, version))

    def _replay(self, python: str | Sequence[str], version: Version | None) -> Release:
        self._budget.enforce()
        try:
            replay = onnxreduce.check if self.is_model else onnxreduce.verify
            result = replay(self._path, stop=self._stop, target_python=python, **self._options)
        except SetupError as error:
            return Release(str(version or ""), None, "it does not run here", str(error))
        except OtherTactics as error:
            reason = "it passes, but with other tactics, which may hide the fault"
            return Release(str(version or error.version), None, reason)
        name = result.environment["target"]["version"]
        if version and not _is_release(name, version):
            return Release(str(version), None, f"its package installs {name} in its place")
        if any(each.repeats(self._failure) for each in result.failures):
            return Release(name, True)
        if result.fails:
            detail = result.failures[0].message.strip()
            return Release(name, None, "it fails in another way", detail)
        return Release(name, False)

    def _add(self, release: Release) -> bool | None:
        self._tried.append(release)
        name = f"{self._runtime} {release.version or 'in that Python'}"
        self._say(f"{name}: {release.outcome}. {release.detail}".strip())
        return release.fails


def _version(name: str) -> Version:
    try:
        return Version(name)
    except ValueError:
        raise InputError(
            f"--releases takes versions such as 10.3 or 1.6.1.120, not {name!r}."
        ) from None


def _is_release(reported: str, wanted: Version) -> bool:
    """A package's version and the runtime's own may differ in the build number that they add."""
    return Version(reported).release[:3] == wanted.release[:3]


def _newest_like(wanted: Version, offered: Sequence[Version]) -> Version | None:
    """10.3 stands for the newest 10.3.x."""
    alike = (each for each in offered if each.release[: len(wanted.release)] == wanted.release)
    return max(alike, default=None)
