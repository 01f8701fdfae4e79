"""A pass is a function of a `Search` that proposes smaller candidates. Its contract:

- It changes the search only through `adopt_first`, which skips any None,
  and reads `search.best` anew after each success.
- It never proposes a candidate of a larger `Size` than the best's; the search asserts that. One of
  the same size, with rounder values say, is checked only if no earlier step had that model.
- Its proposals follow from the best and its failure alone, in a fixed order, the cheapest or
  boldest first. Resuming and `--jobs` depend on that.
- It infers no verdict from a subset or a superset, and runs no check of its own.
- It may be stopped by an exception at any check, so it holds nothing that needs cleaning up.
"""
