"""The releases that the package index offers, each in a cached environment of its own."""

import contextlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from functools import cached_property
from importlib import metadata
from pathlib import Path

from filelock import FileLock
from packaging.version import InvalidVersion, Version

from onnxreduce._core.budget import Budget
from onnxreduce._core.errors import SetupError
from onnxreduce._hosted import system

_READY = "ready"
_POLL_SECONDS = 0.2
_FIRST_FOR_CUDA_13 = Version("10.13.2")
_DRIVER_FOR_CUDA_12, _DRIVER_FOR_CUDA_13 = 525, 580


class Environments:
    """Installs one package's releases with pip, or else with uv, from the index that those use."""

    def __init__(self, package: str, budget: Budget) -> None:
        self.package = package
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
        self.folder = cache / "onnxreduce" / f"python{sys.version_info[0]}.{sys.version_info[1]}"
        self._budget = budget
        self._has_pip = importlib.util.find_spec("pip") is not None

    def offered(self) -> list[Version]:
        """With those in the cache, oldest first. A post-release takes its release's place."""
        cached = (each.parent.name.partition("==") for each in self.folder.glob(f"*==*/{_READY}"))
        names = [version for name, _, version in cached if name.split("-cu")[0] == self.package]
        try:
            pip = [sys.executable, "-m", "pip"] if self._has_pip else [_uv(), "tool", "run", "pip"]
            listing = self._run([*pip, "index", "versions", self.package])
            names += "".join(re.findall(r"(?m)^Available versions: (.*)", listing)).split(", ")
        except SetupError as error:
            if not names:
                raise SetupError(
                    f"The releases of {self.package} could not be listed: {error} With no index, "
                    "name Pythons that have them with --python."
                ) from None
        versions = []
        for name in names:
            with contextlib.suppress(InvalidVersion):
                versions.append(Version(name))
        return list({each.release: each for each in sorted(versions)}.values())

    def has(self, version: Version) -> bool:
        return (self._home(version) / _READY).exists()

    def python_with(self, version: Version) -> list[str]:
        """The command. Raises `SetupError` if the release cannot be installed."""
        home = self._home(version)
        python = str(home / ("Scripts" if os.name == "nt" else "bin") / "python")
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{home}.lock"):
            if not self.has(version):
                try:
                    self._install(home, python, [home.name, *self._companions()])
                    (home / _READY).touch()
                finally:
                    if not self.has(version):
                        shutil.rmtree(home, ignore_errors=True)
        # Without -E, the user's PYTHONPATH could put another release first.
        return [python, "-E"]

    def _home(self, version: Version) -> Path:
        is_split = self.package == "tensorrt" and version.major >= 10
        suffix = f"-cu{_cuda_for(version, self._driver)}" if is_split else ""
        return self.folder / f"{self.package}{suffix}=={version}"

    @cached_property
    def _driver(self) -> int | None:
        versions = system.query_gpus("driver_version")
        return int(major) if versions and (major := versions[0].split(".")[0]).isdigit() else None

    def _companions(self) -> list[str]:
        # Older runtimes do not import beside NumPy 2.
        numpy = "numpy<2" if sys.version_info < (3, 13) else "numpy"
        if not self.package.startswith("tensorrt"):
            return [numpy]
        # The user's own major version suits their driver.
        own = [each.version for each in metadata.distributions(name="cuda-bindings")]
        return [numpy, "cuda-bindings" + (f"=={Version(own[0]).major}.*" if own else "")]

    def _install(self, home: Path, python: str, wanted: list[str]) -> None:
        if self._has_pip:
            # Its own pip, since some releases of TensorRT run the installing Python's pip again.
            self._run([sys.executable, "-m", "venv", "--clear", str(home)])
            self._run([python, "-m", "pip", "install", "--no-input", "--no-compile", *wanted])
        else:
            shutil.rmtree(home, ignore_errors=True)
            self._run([_uv(), "venv", "--python", sys.executable, str(home)])
            self._run([_uv(), "pip", "install", "--python", python, *wanted])

    def _run(self, command: list[str]) -> str:
        self.folder.mkdir(parents=True, exist_ok=True)
        variables = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
        # Not in the current folder, which may be an unzipped bundle with a pip.py or a uv.toml.
        with subprocess.Popen(
            command,
            cwd=self.folder,
            env=variables | {"PIP_DISABLE_PIP_VERSION_CHECK": "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        ) as process:
            while process.returncode is None:
                if self._budget.spent:
                    process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    output = process.communicate(timeout=_POLL_SECONDS)[0]
        self._budget.enforce()
        if process.returncode:
            errors = re.findall(r"(?im)^\W*error\b.*", output) or output.strip().splitlines()[-1:]
            raise SetupError(" ".join(errors[-2:]).strip()[:500])
        return output


def _cuda_for(version: Version, driver: int | None) -> int:
    """The newest CUDA that the release is built for and the driver runs.

    The plain `tensorrt` package takes no notice of the driver, and some of its releases install
    the latest libraries in place of their own.
    """
    has_13 = version >= _FIRST_FOR_CUDA_13
    if has_13 and driver and driver >= _DRIVER_FOR_CUDA_13:
        return 13
    return 11 if driver and driver < _DRIVER_FOR_CUDA_12 and not has_13 else 12


def _uv() -> str:
    if not (program := shutil.which("uv")):
        raise SetupError("This Python has no pip, and there is no uv. Install either.")
    return program
