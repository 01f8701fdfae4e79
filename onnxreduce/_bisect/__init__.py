"""`bisect`: on which releases of its runtime does a repro fail."""
