"""Running a model and saying whether, and how, it fails."""
