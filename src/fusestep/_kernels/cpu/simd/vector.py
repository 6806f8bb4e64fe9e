"""`Vec`: an LLVM vector with Python's operators.

There are no fast-math flags, so infinities and NaNs behave, and nothing is fused but `fma`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeAlias

from llvmlite import ir

BOOL, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16 = ir.HalfType()
F32 = ir.FloatType()
F64 = ir.DoubleType()
_FLOAT_BITS = {F16: 16, F32: 32, F64: 64}

_builder: ContextVar[ir.IRBuilder] = ContextVar("builder")
builder = _builder.get


@contextmanager
def emitting_into(target: ir.IRBuilder) -> Iterator[None]:
    token = _builder.set(target)
    try:
        yield
    finally:
        _builder.reset(token)


def bits_of(element: ir.Type) -> int:
    return _FLOAT_BITS.get(element) or element.width


Operand: TypeAlias = "Vec | float"


def _binary(on_floats: str, on_integers: str, swap: bool = False) -> Callable[[Vec, Operand], Vec]:
    def method(self: Vec, other: Operand) -> Vec:
        a, b = unify(other, self) if swap else unify(self, other)
        emit = getattr(builder(), on_floats if a.is_float else on_integers)
        return Vec(emit(a.value, b.value), a.weak)

    return method


def _comparison(symbol: str) -> Callable[[Vec, Operand], Vec]:
    def method(self: Vec, other: Operand) -> Vec:
        a, b = unify(self, other)
        floats = builder().fcmp_unordered if symbol == "!=" else builder().fcmp_ordered
        emit = floats if a.is_float else builder().icmp_signed
        return Vec(emit(symbol, a.value, b.value), a.weak)

    return method


class Vec:
    """A vector of one lane broadcasts, and mixed widths promote, as in NumPy.

    numba's own scalars arrive as `weak` vectors of one lane. Like Python numbers, they take the
    element type of the other operand.
    """

    def __init__(self, value: ir.Value, weak: bool = False) -> None:
        self.value = value
        self.weak = weak
        self.element: ir.Type = value.type.element
        self.lanes: int = value.type.count
        self.is_float = self.element in _FLOAT_BITS

    __add__ = __radd__ = _binary("fadd", "add")
    __mul__ = __rmul__ = _binary("fmul", "mul")
    __sub__ = _binary("fsub", "sub")
    __rsub__ = _binary("fsub", "sub", swap=True)
    __truediv__ = _binary("fdiv", "")
    __rtruediv__ = _binary("fdiv", "", swap=True)
    __floordiv__ = _binary("", "udiv")
    __and__ = _binary("", "and_")
    __or__ = _binary("", "or_")
    __xor__ = _binary("", "xor")
    __lshift__ = _binary("", "shl")
    __rshift__ = _binary("", "lshr")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    __eq__ = _comparison("==")  # type: ignore[assignment]
    __ne__ = _comparison("!=")  # type: ignore[assignment]

    def __neg__(self) -> Vec:
        return Vec(builder().fneg(self.value), self.weak) if self.is_float else 0 - self

    def __invert__(self) -> Vec:
        return self ^ -1

    def __abs__(self) -> Vec:
        return call("fabs", self)

    def __bool__(self) -> bool:
        raise TypeError("a Vec has no value at compile time: use where() or branch()")

    def to(self, element: ir.Type) -> Vec:
        """Convert by value. Integers are signed, and floats round to nearest."""
        if element == self.element:
            return Vec(self.value)
        wider = bits_of(element) > bits_of(self.element)
        if self.is_float != (element in _FLOAT_BITS):
            name = "fptosi" if self.is_float else "sitofp"
        elif self.is_float:
            name = "fpext" if wider else "fptrunc"
        else:
            name = "sext" if wider else "trunc"
        return self._cast(name, element)

    def zero_extend(self, element: ir.Type) -> Vec:
        return self._cast("zext", element)

    def view(self, element: ir.Type, lanes: int | None = None) -> Vec:
        """Reinterpret the bits."""
        return self._cast("bitcast", element, lanes)

    def _cast(self, name: str, element: ir.Type, lanes: int | None = None) -> Vec:
        result = ir.VectorType(element, lanes or self.lanes)
        return Vec(getattr(builder(), name)(self.value, result))

    def shuffle(self, picks: list[int], other: Vec | None = None) -> Vec:
        """Lanes by number; `other`'s follow this vector's."""
        mask = ir.Constant(ir.VectorType(I32, len(picks)), picks)
        second = self if other is None else other
        return Vec(builder().shuffle_vector(self.value, second.value, mask))

    def broadcast(self, lanes: int) -> Vec:
        if lanes != self.lanes and self.lanes != 1:
            raise TypeError(f"cannot broadcast {self.lanes} lanes to {lanes}")
        return self if lanes == self.lanes else self.shuffle([0] * lanes)

    def lane(self, index: int = 0) -> ir.Value:
        return builder().extract_element(self.value, I32(index))

    def scalar(self) -> Vec:
        """Lane 0, as numba will see an ordinary number."""
        return from_lanes([self.lane()], weak=True)


def from_lanes(values: list[ir.Value], weak: bool = False) -> Vec:
    vector = ir.Constant(ir.VectorType(values[0].type, len(values)), ir.Undefined)
    for index, value in enumerate(values):
        vector = builder().insert_element(vector, value, I32(index))
    return Vec(vector, weak)


def full(number: float, element: ir.Type, lanes: int = 1) -> Vec:
    number = float(number) if element in _FLOAT_BITS else int(number)
    return Vec(ir.Constant(ir.VectorType(element, lanes), [number] * lanes))


def iota(lanes: int, element: ir.Type = I32) -> Vec:
    return Vec(ir.Constant(ir.VectorType(element, lanes), list(range(lanes))))


def unify(*operands: Operand) -> list[Vec]:
    """The operands with one element type and one number of lanes."""
    vectors = [x for x in operands if isinstance(x, Vec)]
    strong = [x for x in vectors if not x.weak]
    if vectors:
        element = max(strong or vectors, key=lambda x: (x.is_float, bits_of(x.element))).element
    else:
        element = F64 if any(isinstance(x, float) for x in operands) else I64
    lanes = max((x.lanes for x in vectors), default=1)
    typed = (x.to(element) if isinstance(x, Vec) else full(x, element) for x in operands)
    return [Vec(x.broadcast(lanes).value, weak=not strong) for x in typed]


def mangled(vector: ir.VectorType) -> str:
    return (
        f"v{vector.count}{'f' if vector.element in _FLOAT_BITS else 'i'}{bits_of(vector.element)}"
    )


def call_llvm(name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    module = builder().module
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = module.globals.get(name) or ir.Function(module, signature, name)
    return builder().call(function, arguments)


def call(intrinsic: str, *operands: Operand) -> Vec:
    """A lane-wise LLVM intrinsic."""
    vectors = unify(*operands)
    kind = vectors[0].value.type
    result = call_llvm(f"llvm.{intrinsic}.{mangled(kind)}", kind, *(x.value for x in vectors))
    return Vec(result, vectors[0].weak)


def fma(a: Operand, b: Operand, c: Operand) -> Vec:
    """a * b + c: one rounding where the target has the instruction, two where not."""
    return call("fmuladd", a, b, c)


def sqrt(x: Vec) -> Vec:
    return call("sqrt", x)


def where(condition: Vec, a: Operand, b: Operand) -> Vec:
    yes, no = unify(a, b)
    lanes = max(condition.lanes, yes.lanes)
    values = (x.broadcast(lanes).value for x in (condition, yes, no))
    return Vec(builder().select(*values), condition.weak and yes.weak)


def maximum(a: Vec, b: Operand) -> Vec:
    """`a` if either is NaN, which is one instruction on x86."""
    return where(a < b, b, a)


def minimum(a: Vec, b: Operand) -> Vec:
    """`a` if either is NaN."""
    return where(a > b, b, a)


def halves(x: Vec) -> tuple[Vec, Vec]:
    lanes = list(range(x.lanes))
    return x.shuffle(lanes[: x.lanes // 2]), x.shuffle(lanes[x.lanes // 2 :])


def fold(x: Vec, combine: Callable[[Vec, Vec], Vec]) -> Vec:
    """Reduce the lanes to one, pairwise and in a fixed order."""
    while x.lanes > 1:
        x = combine(*halves(x))
    return x


def concatenate(parts: list[Vec]) -> Vec:
    """Of 2^n vectors of one length."""
    while len(parts) > 1:
        lanes = list(range(2 * parts[0].lanes))
        parts = [a.shuffle(lanes, b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def transposed(rows: list[Vec]) -> list[Vec]:
    """The columns of a square of 2^n vectors. Each round interleaves its two halves."""
    size = len(rows)
    order = [lane // 2 + size * (lane % 2) for lane in range(2 * size)]
    for _ in range(size.bit_length() - 1):
        pairs = zip(rows[: size // 2], rows[size // 2 :], strict=True)
        rows = [a.shuffle(picks, b) for a, b in pairs for picks in (order[:size], order[size:])]
    return rows


def any_lane(mask: Vec) -> Vec:
    packed = builder().bitcast(mask.value, ir.IntType(mask.lanes))
    return from_lanes([builder().icmp_unsigned("!=", packed, packed.type(0))], weak=True)


def branch(
    condition: Vec, usual: Callable[[], Vec | None], otherwise: Callable[[], Vec | None]
) -> Vec:
    """A real jump on a one-lane condition that nearly always holds. Gives the arm's value."""
    arms = []
    with builder().if_else(condition.lane(), likely=True) as blocks:
        for block, arm in zip(blocks, (usual, otherwise), strict=True):
            with block:
                arms.append((arm(), builder().block))
    first = arms[0][0]
    if first is None:
        return condition
    merged = builder().phi(first.value.type)
    for value, block in arms:
        assert value is not None
        merged.add_incoming(value.value, block)
    return Vec(merged, first.weak)
