"""Shrinking can set off a fault that the user's model never meets. Guards keep it out."""
