"""Is the repro the user's fault? That is asked of the original model, once a search has ended."""
