"""A second environment, with only NumPy and ONNX Runtime 1.19: python -m tests.other_python"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HOME = Path(sys.prefix) / "other"
PYTHON = HOME / "bin" / "python"
needs_other_python = pytest.mark.skipif(
    not (HOME / "installed").exists(), reason="needs a second Python, which make test installs"
)


def oldest_python():
    """3.8 is what JetPack 5 has, and the oldest that can host a side."""
    folders = [*sorted(Path.home().glob(".pyenv/versions/*/bin")), *map(Path, os.get_exec_path())]
    found = (folder / f"python3.{minor}" for minor in range(8, 13) for folder in folders)
    return next(filter(Path.exists, found), sys.executable)


if __name__ == "__main__":
    subprocess.run([oldest_python(), "-m", "venv", "--clear", HOME], check=True)
    subprocess.run([PYTHON, "-m", "pip", "install", "-q", "onnxruntime==1.19.2"], check=True)
