"""One experiment per file: a function from a `Lab` to a `Finding`, or None if it is moot."""
