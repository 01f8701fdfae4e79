"""--reference-model: what a conversion to FP16 or INT8 has cost, and where."""
