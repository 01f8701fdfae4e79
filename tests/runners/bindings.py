"""Install classic TensorRT's real Python bindings, over empty libraries: python -m ...bindings

That gives the real enums, base classes and signatures, with no builder. It needs Linux on x86-64,
binutils and a C compiler. A release that has no wheel for this Python is left out.
"""

import re
import subprocess
import sys
from pathlib import Path

HOME = Path(sys.prefix) / "tensorrt-bindings"
RELEASES = {
    "8.6": "tensorrt-bindings==8.6.1",
    "10": "tensorrt-cu12-bindings==10.16.1.11",
    "11": "tensorrt-cu12-bindings==11.4.0.106",
}
# The bindings import this package first, so that it can load the libraries.
_LOADER = """import ctypes, pathlib
for path in pathlib.Path(__file__).parent.glob("lib*"):
    ctypes.CDLL(str(path), mode=ctypes.RTLD_GLOBAL)
"""


def folder_of(release):
    """None unless it is installed."""
    return HOME / release if (HOME / release / "tensorrt_libs" / "__init__.py").exists() else None


def install(release):
    folder = HOME / release
    pip = [sys.executable, "-m", "pip", "install", "-qU", "--no-deps", "--only-binary=:all:"]
    if subprocess.run([*pip, "--target", folder, RELEASES[release]]).returncode:
        return print(f"TensorRT {release}'s bindings are not available, so their tests will skip.")
    module = folder / "tensorrt_bindings" / "tensorrt.so"
    needed = subprocess.check_output(["readelf", "-d", module], text=True)
    missing = subprocess.check_output(["nm", "-D", "--undefined-only", module], text=True)
    symbols = re.findall(r" U ((?:create|get|init)[A-Z]\w+|_ZN\d+nv\w+)$", missing, re.M)
    code = "".join(f"void *{name}(void) {{ return 0; }}\n" for name in symbols)
    (libraries := folder / "tensorrt_libs").mkdir(exist_ok=True)
    for name in re.findall(r"\[(libnv.*)\]", needed):
        compiler = ["cc", "-shared", "-fPIC", "-xc", "-", f"-Wl,-soname,{name}"]
        subprocess.run([*compiler, "-o", libraries / name], input=code, text=True, check=True)
    (libraries / "__init__.py").write_text(_LOADER)


if __name__ == "__main__":
    for each in RELEASES:
        if not folder_of(each):
            install(each)
