"""A sequence holds the very arrays that it was made of, so an optimizer's update reaches them."""

from typing import Any

from numpy import ndarray

from .registry import ONNX, Node, Outputs, operator

operator("SequenceConstruct", ONNX, on_numpy=True)(lambda node, *arrays: (list(arrays),))
operator("SequenceAt", ONNX, on_numpy=True)(lambda node, arrays, at: (arrays[at.item()],))


@operator("SequenceErase", ONNX, on_numpy=True)
def _erase(node: Node, arrays: list[ndarray], at: Any = None) -> Outputs:
    others = list(arrays)
    del others[-1 if at is None else at.item()]
    return (others,)


@operator("SequenceInsert", ONNX, on_numpy=True)
def _insert(node: Node, arrays: list[ndarray], array: ndarray, at: Any = None) -> Outputs:
    place = len(arrays) if at is None else at.item()
    if abs(place) > len(arrays):
        raise IndexError(f"the position is {place}, in a sequence of {len(arrays)}")
    return ([*arrays[:place], array, *arrays[place:]],)
