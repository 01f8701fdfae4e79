"""`reduce`: from a failing model to a verified repro of each of its faults."""
