"""Whether a model passes: the judge, its references and its metric."""
