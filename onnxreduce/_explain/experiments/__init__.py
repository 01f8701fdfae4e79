"""One experiment per file: a function from a `Lab` to an `Answer`, or None if it is moot."""
