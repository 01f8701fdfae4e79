"""Running models: the sides and their workers, the journal of what was run, and the run folder."""
