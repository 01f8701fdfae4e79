"""`check` and `verify`: whether a model, or a written repro, fails."""
