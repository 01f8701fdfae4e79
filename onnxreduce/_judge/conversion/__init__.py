"""How a converted model differs from its float model, and at which places."""
