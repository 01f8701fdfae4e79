"""Files of a run folder that several packages write or read."""

TIMING_CACHE, CALIBRATION_CACHE = "timing.cache", "calibration.cache"
TWIN, WORKAROUND = "twin.onnx", "workaround.onnx"
FP32_NODES, TRTEXEC_FLAGS = "fp32_nodes.json", "trtexec_flags.txt"
# In the scratch folder: the file that every candidate's large weights point into.
WEIGHTS = "weights.bin"
