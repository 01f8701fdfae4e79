"""Why a model fails: experiments, a verdict, and a workaround tried on the original."""
