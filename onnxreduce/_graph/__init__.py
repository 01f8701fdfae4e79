"""ONNX models: loading, recording their values, carving and rewriting them."""
