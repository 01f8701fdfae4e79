"""From a failing model to one that passes: which remedies to try, where, and which to keep."""
