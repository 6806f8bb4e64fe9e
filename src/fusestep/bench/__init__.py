"""The benchmark behind `fusestep bench`. See docs/performance.md for the method."""

__all__: list[str] = []
