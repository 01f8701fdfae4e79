"""The search for a smaller failing model. It knows neither ONNX nor any runtime."""
