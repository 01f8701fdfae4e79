"""One runner for each runtime, and the comparison. Workers import them, and repro.py embeds them.

So each imports only the standard library, NumPy and its runtime, runs on Python 3.8, and has no
top-level name that another has, bar `describe` and `explain`. A runner called NAME offers:

- `describe(settings, log)`: import the runtime, prove that it works or raise `OSError`, and return
  its `runtime` name, its `version`, and `tf32` if that is in effect. `log()` is what was printed.
- `build_NAME` and `run_NAME(model, feeds, settings, stage)`; the second returns outputs by name.
  An output of which some values were never written is a masked array.
  `model` is a path, and `settings` holds what the rows of `_core/settings.py` apply to the runtime.
- Optionally `inspect_NAME`, which returns details too; `explain(message, log)`, with which a worker
  may replace an error's message by a line of the log; and `handover()`, which adds details to any
  answer, even an error.
- Optionally `timer_NAME`, which builds, and returns a function that gives the seconds of a run.

`describe` may return `traits` too: what the runtime can do, which no report or fingerprint holds.
Workers import NAME_worker in the runner's place if there is one, for all that repro.py never needs.

The model has failed if anything is raised within `with stage(NAME):` (parse, build, load or run),
or a `ModelError` of the module anywhere. Elsewhere `OSError` means a broken set-up, and
`NotImplementedError` that the model cannot be handed to the runtime faithfully.

repro.py gets the docstring's first line and what it calls, without `stage`, and without each block
`if "key" in settings:` whose key it does not pass. So put what is seldom needed in such a block.
"""
