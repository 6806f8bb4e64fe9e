"""`fusestep estimate`: what a model would save, from its configuration alone."""

__all__: list[str] = []
