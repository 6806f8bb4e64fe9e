"""Random nodes of the standard operators that exported models use.

Each maker takes a `Draw`, and gives a node's inputs, its attributes, and perhaps its number of
outputs. An input or attribute that is None is left out. Not every draw need be valid.
"""

import numpy as np

MAKERS = {}
OPSETS = [11, 13, 14, 17, 18, 19, 20]


class Draw:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.opset = self.one_of(*OPSETS)

    def one_of(self, *choices):
        return choices[self.random.integers(len(choices))]

    def maybe(self, value):
        return self.one_of(value, None)

    def since(self, opset, value):
        return value if self.opset >= opset else None

    def flag(self):
        return self.one_of(None, 0, 1)

    def between(self, least, most, count=None):
        return self.random.integers(least, most + 1, count).tolist()

    def shape(self, least_rank=1):
        return self.between(1, 5, self.between(least_rank, 4))

    def floats(self, *shape):
        return np.asarray(self.random.normal(size=shape) * 2, np.float32)

    def positive(self, *shape):
        return abs(self.floats(*shape)) + np.float32(0.1)

    def halves(self, *shape):
        """With ties."""
        return np.asarray(self.floats(*shape).round() / 2, np.float32)

    def numbers(self, *shape):
        integers = np.asarray(self.floats(*shape) * 3, np.int64)
        return self.one_of(self.floats(*shape), self.halves(*shape), integers)

    def bools(self, *shape):
        return np.asarray(self.floats(*shape) > 0)

    def axis(self, x):
        return self.between(-x.ndim, x.ndim - 1)

    def axes(self, rank):
        chosen = self.random.permutation(rank)[: self.between(1, rank)]
        return [int(axis) - rank * self.between(0, 1) for axis in chosen]

    def broadcasting(self, shape):
        return [self.one_of(size, size, 1) for size in shape[self.between(0, len(shape)) :]]

    def indices(self, size, *shape):
        return self.random.integers(-size, size, shape)


def ints(values):
    return None if values is None else np.array(values, np.int64)


def makes(*names):
    def register(maker):
        MAKERS.update(dict.fromkeys(" ".join(names).split(), maker))
        return maker

    return register


def moved_to_an_input(draw, opset, x, name, values, **attributes):
    if draw.opset >= opset:
        return [x, ints(values)], attributes
    return [x], {name: values, **attributes}


# Element by element


@makes("Abs Neg Sign Floor Ceil Round Exp Erf Tanh Sigmoid Relu Sin Cos Tan Atan Sinh Cosh")
@makes("Softplus Softsign HardSwish Mish IsNaN Identity Size NonZero")
@makes("Acos Acosh Asin Asinh Atanh")
def _(draw):
    return [draw.numbers(*draw.shape()) * draw.one_of(1, 1, 10)], {}


@makes("Log Sqrt Reciprocal")
def _(draw):
    return [draw.positive(*draw.shape(0))], {}


@makes("Elu Celu LeakyRelu ThresholdedRelu Selu HardSigmoid")
def _(draw):
    return [draw.floats(*draw.shape())], {"alpha": draw.maybe(0.4)}


@makes("Gelu")
def _(draw):
    return [draw.floats(*draw.shape())], {"approximate": draw.maybe("tanh")}


@makes("IsInf")
def _(draw):
    x = np.array([1, np.inf, -np.inf, np.nan], np.float32)
    return [x], {"detect_negative": draw.flag(), "detect_positive": draw.flag()}


@makes("Add Sub Mul Div Equal Less LessOrEqual Greater GreaterOrEqual Max Min Sum Mean PRelu")
def _(draw):
    x = draw.numbers(*draw.shape())
    other = np.asarray(draw.floats(*draw.broadcasting(x.shape)) * 2).astype(x.dtype)
    return [x, np.where(other == 0, x.dtype.type(3), other)], {}


@makes("Mod")
def _(draw):
    x = draw.numbers(*draw.shape())
    return [x, np.array(draw.one_of(3, -2), x.dtype)], {"fmod": draw.flag()}


@makes("Pow")
def _(draw):
    x = abs(draw.numbers(*draw.shape())) + 1
    return [x, np.array(draw.one_of(2, 3), draw.one_of(x.dtype, np.int64, np.float32))], {}


@makes("And Or Xor")
def _(draw):
    x = draw.bools(*draw.shape())
    return [x, draw.bools(*draw.broadcasting(x.shape))], {}


@makes("Not")
def _(draw):
    return [draw.bools(*draw.shape(0))], {}


@makes("Where")
def _(draw):
    x = draw.numbers(*draw.shape())
    return [draw.bools(*draw.broadcasting(x.shape)), x, np.array(7, x.dtype)], {}


@makes("Clip")
def _(draw):
    x = draw.numbers(*draw.shape())
    return [x, *(draw.maybe(np.array(draw.between(-2, 2), x.dtype)) for _ in range(2))], {}


@makes("Cast")
def _(draw):
    return [draw.numbers(*draw.shape(0))], {"to": draw.one_of(1, 6, 7, 9, 10, 11)}


@makes("CastLike")
def _(draw):
    return [draw.numbers(*draw.shape(0)), draw.numbers(1)], {}


# Along axes


@makes("ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceSumSquare")
def _reduction(draw, x=None):
    x = draw.numbers(*draw.shape()) if x is None else x
    flags = {"keepdims": draw.flag(), "noop_with_empty_axes": draw.since(18, draw.maybe(0))}
    return moved_to_an_input(draw, 18, x, "axes", draw.maybe(draw.axes(x.ndim)), **flags)


@makes("ReduceLogSumExp")
def _(draw):
    return _reduction(draw, draw.floats(*draw.shape()) * draw.one_of(1, 30))


@makes("ReduceSum")
def _(draw):
    x = draw.numbers(*draw.shape())
    flags = {"keepdims": draw.flag(), "noop_with_empty_axes": draw.since(13, draw.flag())}
    return moved_to_an_input(draw, 13, x, "axes", draw.maybe(draw.axes(x.ndim)), **flags)


@makes("ArgMax ArgMin")
def _(draw):
    x = draw.halves(*draw.shape())
    last = draw.since(12, draw.flag())
    return [x], {
        "axis": draw.maybe(draw.axis(x)),
        "keepdims": draw.flag(),
        "select_last_index": last,
    }


@makes("Softmax LogSoftmax Hardmax Flatten")
def _(draw):
    x = draw.floats(*draw.shape(2)) * draw.one_of(1, 30)
    return [x], {"axis": draw.maybe(draw.axis(x))}


@makes("CumSum")
def _(draw):
    x = draw.numbers(*draw.shape())
    axis = draw.one_of(draw.axis(x), [draw.axis(x)])
    return [x, ints(axis)], {"exclusive": draw.flag(), "reverse": draw.flag()}


@makes("TopK")
def _(draw):
    x = draw.numbers(*draw.shape())
    axis = draw.axis(x)
    return [x, ints([draw.between(1, x.shape[axis])])], {"axis": axis, "largest": draw.flag()}, 2


@makes("LpNormalization")
def _(draw):
    x = draw.halves(*draw.shape())
    return [x], {"axis": draw.maybe(draw.axis(x)), "p": draw.one_of(None, 1, 2)}


@makes("LayerNormalization")
def _(draw):
    x = draw.floats(*draw.shape(), 3)
    axis = draw.axis(x)
    scale, bias = (draw.floats(*x.shape[axis:]) for _ in range(2))
    return [x, scale, draw.maybe(bias)], {"axis": axis, "epsilon": draw.maybe(0.1)}, 3


@makes("InstanceNormalization")
def _(draw):
    return [draw.floats(2, 3, *draw.shape()), *draw.floats(2, 3)], {"epsilon": 0.1}


@makes("BatchNormalization")
def _(draw):
    inputs = [draw.floats(4, 3, *draw.shape(0)), *draw.floats(3, 3), draw.positive(3)]
    training = draw.since(14, draw.flag())
    attributes = {
        "epsilon": draw.maybe(0.1),
        "momentum": draw.maybe(0.7),
        "training_mode": training,
    }
    return inputs, attributes, 3 if training else 1


@makes("LRN")
def _(draw):
    attributes = {"size": draw.one_of(1, 3, 5), "alpha": 0.5, "bias": draw.maybe(2.0)}
    return [draw.floats(*draw.between(1, 6, 4))], attributes


@makes("NegativeLogLikelihoodLoss")
def _(draw):
    rest = draw.shape(0)[:2]
    inputs = [
        draw.floats(5, 4, *rest),
        abs(draw.indices(3, 5, *rest)),
        draw.maybe(draw.positive(4)),
    ]
    reduction = draw.one_of(None, "sum", "none")
    return inputs, {"reduction": reduction, "ignore_index": draw.one_of(None, 1, -100)}


# Products


@makes("MatMul")
def _(draw):
    a = draw.numbers(*draw.shape())
    b = draw.floats(*draw.one_of([a.shape[-1]], [*draw.broadcasting(a.shape[:-2]), a.shape[-1], 3]))
    return [a, b.astype(a.dtype)], {}


@makes("Gemm")
def _(draw):
    inputs = [
        draw.floats(3, 3),
        draw.floats(3, 3),
        draw.maybe(draw.floats(*draw.broadcasting([3, 3]))),
    ]
    factors = {"alpha": draw.maybe(0.5), "beta": draw.maybe(-2.0)}
    return inputs, {"transA": draw.flag(), "transB": draw.flag(), **factors}


@makes("Einsum")
def _(draw):
    equation = draw.one_of(
        "bij,bjk->bik", "...ij, ...kj -> ...ik", "bij,bjk", "bii,bjk->k", "ijk,ijk->"
    )
    return [draw.floats(3, 3, 3), draw.floats(3, 3, 3)], {"equation": equation}


# Moving elements


@makes("Shape")
def _(draw):
    bounds = {name: draw.since(15, draw.maybe(draw.between(-5, 5))) for name in ("start", "end")}
    return [draw.floats(*draw.shape(0))], bounds


@makes("ConstantOfShape")
def _(draw):
    return [ints(draw.shape(0))], {"value": draw.maybe(draw.numbers(1))}


@makes("Range")
def _(draw):
    dtype = draw.one_of(np.int64, np.float32)
    bounds = [*draw.between(-6, 6, 2), draw.one_of(1, 2, -1, -3)]
    return [np.array(bound, dtype) for bound in bounds], {}


@makes("EyeLike")
def _(draw):
    return [draw.floats(3, 4)], {"k": draw.maybe(draw.between(-4, 4)), "dtype": draw.maybe(7)}


@makes("Reshape")
def _(draw):
    return [draw.numbers(2, 3, 4), ints(draw.one_of([0, -1], [-1], [4, 0, 2], [0, 0, 2, -1]))], {}


@makes("Transpose")
def _(draw):
    x = draw.numbers(*draw.shape())
    return [x], {"perm": draw.maybe(draw.random.permutation(x.ndim).tolist())}


@makes("Squeeze")
def _(draw):
    axes = draw.one_of(None, [0], [-2], [2, 0], [0, -2], [-4, -2], [-2, -4])
    return moved_to_an_input(draw, 13, draw.numbers(1, 3, 1, 2), "axes", axes)


@makes("Unsqueeze")
def _(draw):
    axes = draw.axes(4)[:2]
    return moved_to_an_input(draw, 13, draw.numbers(*[2, 3, 4][: 4 - len(axes)]), "axes", axes)


@makes("Expand")
def _(draw):
    shape = draw.shape()
    return [draw.numbers(*draw.broadcasting(shape)), ints(draw.broadcasting(shape))], {}


@makes("Tile")
def _(draw):
    x = draw.numbers(*draw.shape())
    return [x, ints(draw.between(1, 3, x.ndim))], {}


@makes("Concat")
def _(draw):
    x = draw.numbers(*draw.shape())
    return [x, x + 1, x][: draw.between(1, 3)], {"axis": draw.axis(x)}


@makes("Split")
def _(draw):
    x, sizes = draw.numbers(*[draw.one_of(6, 7)] * 2), draw.maybe([1, 3, 2])
    count = None if sizes else draw.since(18, 3)
    return *moved_to_an_input(draw, 13, x, "split", sizes, axis=draw.axis(x), num_outputs=count), 3


@makes("Slice")
def _(draw):
    x = draw.numbers(*draw.shape())
    axes = draw.axes(x.ndim)
    starts = draw.between(-7, 7, len(axes))
    ends = [draw.one_of(draw.between(-7, 7), 2**62, -(2**62)) for _ in axes]
    steps = [draw.one_of(1, 2, -1, -2) for _ in axes]
    return [x, *map(ints, (starts, ends, draw.maybe(axes), draw.maybe(steps)))], {}


@makes("Pad")
def _(draw):
    x = draw.numbers(4, 5, 4)
    axes = draw.since(18, draw.maybe(draw.axes(3)))
    amounts = draw.between(draw.one_of(0, -1), 2, 2 * len(axes or x.shape))
    mode = draw.one_of(None, "reflect", "edge", draw.since(19, "wrap"))
    return [x, ints(amounts), draw.maybe(np.array(3, x.dtype)), ints(axes)], {"mode": mode}


@makes("Trilu")
def _(draw):
    x = draw.numbers(*draw.shape(2))
    return [x, ints(draw.maybe(draw.between(-3, 3)))], {"upper": draw.flag()}


@makes("DepthToSpace")
def _(draw):
    return [draw.floats(2, 8, 3, 2)], {"blocksize": 2, "mode": draw.maybe("CRD")}


@makes("SpaceToDepth")
def _(draw):
    return [draw.floats(2, 3, 6, 12)], {"blocksize": draw.between(2, 3)}


@makes("Gather")
def _(draw):
    x = draw.numbers(*draw.shape())
    axis = draw.axis(x)
    shape = draw.one_of(draw.shape(0)[:2], [0], [2, 0])
    return [x, draw.indices(x.shape[axis], *shape)], {"axis": axis}


def _element_indices(draw):
    x = draw.numbers(*draw.shape())
    axis = draw.axis(x)
    shape = draw.one_of(list(x.shape), [draw.between(1, size) for size in x.shape])
    every = draw.random.random(x.shape).argsort(axis) - draw.one_of(0, x.shape[axis])
    return x, every[tuple(map(slice, shape))], axis


@makes("GatherElements")
def _(draw):
    x, indices, axis = _element_indices(draw)
    return [x, indices], {"axis": axis}


def _scattering(draw):
    return draw.one_of(None, draw.since(16, "add"), draw.since(16, "mul"), draw.since(18, "max"))


@makes("ScatterElements")
def _(draw):
    (x, indices, axis), reduction = _element_indices(draw), _scattering(draw)
    indices = indices // 2 if reduction else indices
    updates = draw.floats(*indices.shape).astype(x.dtype)
    return [x, indices, updates], {"axis": axis, "reduction": reduction}


@makes("GatherND")
def _(draw):
    batch = draw.between(0, 2) if draw.opset > 11 else 0
    shape = [*[3] * batch, *draw.shape(0)[:2], draw.between(1, 2)]
    return [draw.numbers(3, 3, 3, 3), draw.indices(3, *shape)], {"batch_dims": batch or None}


@makes("ScatterND")
def _(draw):
    x, depth, reduction = draw.numbers(4, 4, 4), draw.between(1, 3), _scattering(draw)
    indices = draw.indices(4, 2, 2, depth)
    if not reduction:
        indices[..., 0] = [[0, -1], [2, 1]]
    updates = draw.floats(2, 2, *x.shape[depth:]).astype(x.dtype)
    return [x, indices, updates], {"reduction": reduction}


@makes("OneHot")
def _(draw):
    indices = draw.indices(5, *draw.shape()[:2])
    return [indices, ints(4), draw.numbers(2)], {"axis": draw.maybe(draw.axis(indices))}


@makes("Compress")
def _(draw):
    return [draw.numbers(4, 4), draw.bools(draw.between(2, 4))], {"axis": draw.one_of(None, 0, -1)}


# Windows


def _window(draw, rank):
    kernel = draw.between(1, 3, rank)
    pads = [draw.between(0, size - 1) for size in kernel * 2]
    automatic = {"auto_pad": draw.one_of("SAME_UPPER", "SAME_LOWER", "VALID")}
    padding = draw.one_of({}, {"pads": pads}, {"pads": pads}, automatic)
    dilations = None if padding is automatic else draw.maybe(draw.between(1, 2, rank))
    strides = draw.maybe([draw.between(1, size) for size in kernel])
    return {"kernel_shape": kernel, "strides": strides, "dilations": dilations, **padding}


def _convolution(draw):
    rank, group = draw.between(1, 3), draw.between(1, 2)
    window = _window(draw, rank) | {"group": group}
    x, kernel = draw.floats(2, 4, *draw.between(5, 7, rank)), window["kernel_shape"]
    return x, kernel, group, window | {"kernel_shape": draw.maybe(kernel)}


@makes("Conv")
def _(draw):
    x, kernel, group, window = _convolution(draw)
    return [x, draw.floats(6, 4 // group, *kernel), draw.maybe(draw.floats(6))], window


@makes("ConvTranspose")
def _(draw):
    x, kernel, group, window = _convolution(draw)
    strides = window["strides"] or [1] * len(kernel)
    window["output_padding"] = draw.maybe([draw.between(0, stride - 1) for stride in strides])
    if "pads" not in window:
        sizes = [size * stride for size, stride in zip(x.shape[2:], strides, strict=True)]
        window["output_shape"] = draw.maybe(sizes)
    return [x, draw.floats(4, 6 // group, *kernel), draw.maybe(draw.floats(6))], window


def _pooling(draw):
    rank = draw.between(1, 3)
    window = _window(draw, rank)
    window["ceil_mode"] = None if "auto_pad" in window else draw.flag()
    return [draw.floats(2, 2, *draw.between(5, 7, rank))], window


@makes("MaxPool")
def _(draw):
    inputs, window = _pooling(draw)
    return inputs, window | {"storage_order": draw.flag()}, draw.between(1, 2)


@makes("AveragePool")
def _(draw):
    inputs, window = _pooling(draw)
    window["dilations"] = draw.since(19, window["dilations"])
    return inputs, window | {"count_include_pad": draw.flag()}


@makes("GlobalAveragePool GlobalMaxPool")
def _(draw):
    return [draw.floats(2, 3, *draw.shape()[:3])], {}


@makes("Resize")
def _(draw):
    x = draw.floats(2, 2, *draw.between(2, 6, 2))
    scales = np.array([1, 1, *(draw.one_of(0.5, 0.75, 1, 1.5, 2, 3) for _ in range(2))], np.float32)
    nothing = None if draw.opset >= 13 else np.empty(0, np.float32)
    target = draw.one_of([scales], [nothing, ints([2, 2, *draw.between(1, 9, 2)])])
    rules = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
    return [x, nothing, *target], {
        "mode": draw.one_of(None, "linear", "cubic"),
        "coordinate_transformation_mode": draw.one_of(None, *rules),
        "nearest_mode": draw.one_of(None, "floor", "ceil", "round_prefer_ceil"),
        "cubic_coeff_a": draw.maybe(-0.5),
        "exclude_outside": draw.one_of(None, None, None, 1),
    }


@makes("GridSample")
def _(draw):
    modes = ("linear", "cubic") if draw.opset >= 20 else ("bilinear", "bicubic")
    return [draw.floats(2, 2, 4, 5), draw.floats(2, 3, 2, 2) / 3], {
        "mode": draw.one_of(None, "nearest", *modes),
        "padding_mode": draw.one_of(None, "border", "reflection"),
        "align_corners": draw.flag(),
    }


# Recurrent layers


def _recurrent(draw, gates, states):
    direction = draw.one_of(None, "reverse", "bidirectional")
    ways = 2 if direction == "bidirectional" else 1
    weights = [draw.floats(ways, gates * 2, size) / 3 for size in (5, 2)]
    optional = [draw.floats(ways, gates * 4), np.array([4, 1, 3], np.int32)]
    optional += [draw.floats(ways, 3, 2) for _ in range(states)]
    inputs = [draw.floats(4, 3, 5), *weights, *map(draw.maybe, optional)]
    return inputs, {"hidden_size": 2, "direction": direction, "clip": draw.maybe(0.8)}, ways


@makes("LSTM")
def _(draw):
    inputs, attributes, ways = _recurrent(draw, gates=4, states=2)
    return [*inputs, draw.maybe(draw.floats(ways, 6))], attributes, 3


@makes("GRU")
def _(draw):
    inputs, attributes, _ = _recurrent(draw, gates=3, states=1)
    return inputs, attributes | {"linear_before_reset": draw.flag()}, 2


@makes("RNN")
def _(draw):
    inputs, attributes, ways = _recurrent(draw, gates=1, states=1)
    return inputs, attributes | {"activations": draw.maybe(["Relu"] * ways)}, 2
