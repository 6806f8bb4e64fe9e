"""`fusestep parity`, the differential tester: Paddle against the converter and the dialect."""

__all__: list[str] = []
