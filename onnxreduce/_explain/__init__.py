"""Why a model fails: experiments, and a verdict."""
