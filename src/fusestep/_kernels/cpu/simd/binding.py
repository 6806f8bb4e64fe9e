"""Lets numba hold `Vec` values and call the Python functions that emit them."""

import functools
import typing
from collections.abc import Callable
from typing import Any, TypeVar

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typing import signature
from numba.extending import intrinsic, models, register_model

from .vector import BOOL, F64, I64, Vec, builder, emitting_into, from_lanes

_SCALARS = {types.int64: I64, types.float64: F64, types.boolean: BOOL}
Function = TypeVar("Function", bound=Callable[..., Any])


class VecType(types.Type):
    def __init__(self, vector: ir.VectorType) -> None:
        self.vector = vector
        super().__init__(f"Vec{vector}")


@register_model(VecType)
class _VecModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VecType) -> None:
        super().__init__(manager, kind, kind.vector)


def _rebuild(like: type, items: list[Any]) -> Any:
    return tuple(items) if like is tuple else like(*items)


def _llvm_type(kind: types.Type) -> ir.Type:
    if isinstance(kind, types.BaseTuple):
        members = [_llvm_type(member) for member in kind]
        if isinstance(kind, types.UniTuple | types.NamedUniTuple):
            return ir.ArrayType(members[0], len(members))
        return ir.LiteralStructType(members)
    return kind.vector if isinstance(kind, VecType) else _SCALARS[kind]


def _numba_type(value: Any) -> types.Type:
    if value is None:
        return types.none
    if isinstance(value, tuple):
        return types.BaseTuple.from_types([_numba_type(item) for item in value], type(value))
    if value.weak:
        return next(kind for kind, element in _SCALARS.items() if element == value.element)
    return VecType(value.value.type)


def _from_numba(kind: types.Type, value: ir.Value) -> Any:
    if isinstance(kind, types.BaseTuple):
        items = [_from_numba(k, builder().extract_value(value, i)) for i, k in enumerate(kind)]
        return _rebuild(getattr(kind, "instance_class", tuple), items)
    return Vec(value) if isinstance(kind, VecType) else from_lanes([value], weak=True)


def _to_numba(kind: types.Type, value: Any) -> ir.Value:
    if isinstance(kind, types.BaseTuple):
        packed = ir.Constant(_llvm_type(kind), ir.Undefined)
        for index, (member, item) in enumerate(zip(kind, value, strict=True)):
            packed = builder().insert_value(packed, _to_numba(member, item), index)
        return packed
    return value.lane() if value.weak else value.value


def inlined(function: Function) -> Function:
    """Make a function of `Vec`s, and of tuples of them, callable from a numba kernel."""

    @functools.cache
    def result_type(kinds: tuple[types.Type, ...]) -> types.Type:
        # numba wants the type before the code, so emit the code once into a throwaway function.
        prototype = ir.FunctionType(ir.VoidType(), [_llvm_type(kind) for kind in kinds])
        scratch = ir.Function(ir.Module(), prototype, "scratch")
        with emitting_into(ir.IRBuilder(scratch.append_basic_block())):
            return _numba_type(function(*map(_from_numba, kinds, scratch.args)))

    def typer(typing_context: Any, *arguments: types.Type) -> Any:
        kinds = tuple(types.unliteral(kind) for kind in arguments)
        result = result_type(kinds)

        def emit(context: Any, target: ir.IRBuilder, _: Any, packed: list[ir.Value]) -> ir.Value:
            with emitting_into(target):
                values = cgutils.unpack_tuple(target, packed[0], len(kinds))
                value = function(*map(_from_numba, kinds, values))
                return context.get_dummy_value() if value is None else _to_numba(result, value)

        return signature(result, types.StarArgTuple.from_types(kinds)), emit

    typer.__name__ = function.__name__
    return typing.cast(Function, intrinsic(typer))
