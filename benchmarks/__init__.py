"""Benchmarks, and the generated networks that the tests share with them."""
