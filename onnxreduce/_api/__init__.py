"""The public functions, each put together from the layers below."""
