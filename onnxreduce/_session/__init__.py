"""What every command starts with: the model, its samples, the judge and the first check."""
