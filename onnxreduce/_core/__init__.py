"""Types and helpers that every layer shares. Nothing here imports ONNX or a runtime."""
