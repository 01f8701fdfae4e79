"""What runs in the Python that hosts a side, beside the runners.

That Python may be 3.8, on another machine, with only NumPy and a runtime. So this package and
`_runners` are sent to it as text, and import nothing else of ours.
"""
