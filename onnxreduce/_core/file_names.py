"""The files of a run folder."""

TIMING_CACHE, CALIBRATION_CACHE = "timing.cache", "calibration.cache"
TWIN, WORKAROUND = "twin.onnx", "workaround.onnx"
FIXED, PARTLY_FIXED = "fixed.onnx", "partial.onnx"
FP32_NODES, TRTEXEC_FLAGS = "fp32_nodes.json", "trtexec_flags.txt"
# Every candidate's large weights point into this one file.
SCRATCH, WEIGHTS = ".scratch", "weights.bin"
WEIGHTS_IN_SCRATCH = f"{SCRATCH}/{WEIGHTS}"

REPORTS = ("report.md", "report.html", "report.json")
OF_A_FIX = (FIXED, f"{FIXED}.data", PARTLY_FIXED, f"{PARTLY_FIXED}.data", FP32_NODES, TRTEXEC_FLAGS)
OF_A_REPRO = (
    *(name + end for name in ("repro.onnx", TWIN, WORKAROUND) for end in ("", ".data")),
    *("inputs.npz", "expected.npz", "actual.npz", "passing.onnx", "passing.npz"),
    *(TIMING_CACHE, CALIBRATION_CACHE, "build.log", "repro.py", "bundle.zip"),
)
