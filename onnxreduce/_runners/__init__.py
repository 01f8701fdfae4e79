"""One runner for each runtime, and the comparison. Workers import them, and repro.py embeds them.

So each imports only the standard library, NumPy and its runtime, and runs on Python 3.8. A runner
called NAME offers:

- `describe(settings, log)`: prove that the runtime works here, and return its versions.
- `build_NAME` and `run_NAME(model, feeds, settings, stage)`; the second returns outputs by name.
- Optionally `inspect_NAME`, which returns details too, and `explain(message, log)`.

The model has failed if anything is raised within `with stage(name):`, or a `ModelError` of the
module anywhere. Elsewhere `OSError` means a broken set-up, and `NotImplementedError` that the model
cannot be handed to the runtime faithfully. repro.py leaves out each block `if "key" in settings:`
(or `limits`) whose key it does not have, so put what is seldom needed under one. It leaves out
`stage` too, which must come last in a call.
"""
