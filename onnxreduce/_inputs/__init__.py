"""Users' files and flags, turned into feeds."""
