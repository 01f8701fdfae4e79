"""Many models in one night: a plan, isolated jobs under joblib, and one summary."""
