"""One result, written out as files."""
