"""The code that runs inside worker processes, one module per runtime."""
