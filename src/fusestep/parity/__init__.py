"""The differential tester behind `fusestep parity`: Paddle against the converter and the dialect."""

__all__: list[str] = []
