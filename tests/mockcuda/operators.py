"""The value of an operation on the mock's tensors: the CPU's, except where a card differs."""

import torch
from torch import Tensor

GEMMS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_"}
# The host must have these results, or their sizes, before it can go on.
WAITS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "unique_dim"}
_MAY_MIX_DEVICES = {"copy_", "index", "index_put_", "_index_put_impl_"}
_TAKE_NUMBERS = {"add", "sub", "mul", "div", "floor_divide"}


def tensors_in(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def each(function, value):
    if isinstance(value, list | tuple):
        return [each(function, item) for item in value]
    return function(value)


def as_cpu(value):
    """On the same memory."""
    if isinstance(value, Tensor) and value.is_cuda:
        return torch.ops.mock.as_cpu.default(value)
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _as_meta(value):
    if isinstance(value, Tensor) and value.is_cuda:
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return torch.device("meta") if isinstance(value, torch.device) else value


def _frozen(value):
    """A launch takes a 0-D host tensor by value."""
    return value.clone() if isinstance(value, Tensor) and value.is_cpu else value


def _resized(out, shape):
    with torch.cuda.device_of(out):
        return out if out.shape == shape else out.resize_(shape)


class Operation:
    """One call of an operator, with its arguments by name."""

    def __init__(self, op, args, kwargs):
        self.op = op
        self.name = op._opname
        self.schema = op._schema
        names = (argument.name for argument in self.schema.arguments)
        self.arguments = dict(zip(names, args, strict=False)) | kwargs
        self.written = [
            argument.name
            for argument in self.schema.arguments
            if argument.alias_info and argument.alias_info.is_write
        ]
        self.tensors = tensors_in(list(self.arguments.values()))
        self.device = next((t.device for t in self.tensors if t.is_cuda), kwargs.get("device"))

    @property
    def outs(self):
        return [self.arguments[name] for name in self.written]

    @property
    def waits(self):
        indices = tensors_in(self.arguments.get("indices"))
        return self.name in WAITS or any(index.dtype is torch.bool for index in indices)

    @property
    def logged_name(self):
        """A scatter in place reaches the mock as one whose `out` is its input."""
        is_in_place = self.name.startswith("scatter") and "out" in self.arguments
        is_in_place = is_in_place and self.arguments["out"].is_set_to(self.arguments["self"])
        return f"{self.name}_" if is_in_place else self.name

    def check(self):
        """Raise where torch's CUDA kernels would."""
        strays = [t for t in self.tensors if t.device != self.device and (t.ndim or t.is_cuda)]
        if strays and self.name not in _MAY_MIX_DEVICES:
            found = sorted({str(tensor.device) for tensor in self.tensors})
            raise RuntimeError(f"mock CUDA: {self.name} expects one device, and got {found}")
        if self.arguments.get("generator") is not None:  # There are only the CPU's.
            raise RuntimeError("mock CUDA: expected a 'cuda' device type for generator")
        widens_float16 = (
            self.name in GEMMS
            and self.arguments.get("out_dtype") is torch.float32
            and any(tensor.dtype is torch.float16 for tensor in self.tensors)
        )
        if widens_float16 and torch.backends.cuda.matmul.allow_fp16_accumulation:
            raise RuntimeError("mock CUDA: allow_fp16_accumulation rules out a float32 product")

    def freeze_host_arguments(self):
        self.arguments = {name: each(_frozen, value) for name, value in self.arguments.items()}

    def outline(self):
        """Its results on the meta device. None if they are all among its arguments already."""
        outs_have_shapes = self.written and all(out.numel() for out in tensors_in(self.outs))
        if outs_have_shapes or not self.schema.returns:
            return None
        return self._call({name: each(_as_meta, value) for name, value in self.arguments.items()})

    def compute(self):
        """Its results on the CPU. What it writes in place is written on the device."""
        arguments = {name: each(as_cpu, value) for name, value in self.arguments.items()}
        if self.name in GEMMS and any(tensor.itemsize == 2 for tensor in self.tensors):
            return self._product_in_float32(arguments)
        for argument in self.schema.arguments:
            is_number = isinstance(arguments.get(argument.name), int | float)
            wants_tensor = str(argument.type) == "Tensor"
            if is_number and wants_tensor and self.name.rstrip("_") not in _TAKE_NUMBERS:
                arguments[argument.name] = torch.tensor(arguments[argument.name], device="cpu")
        if self.name in ("_softmax", "_log_softmax") and arguments["half_to_float"]:
            arguments.update(self=arguments["self"].float(), half_to_float=False)
        found = self._call(arguments)
        for out, value in zip(tensors_in(self.outs), tensors_in(found), strict=False):
            if out.is_cuda and out.shape != value.shape and self.schema.returns[0].alias_info:
                as_cpu(_resized(out, value.shape)).copy_(value)
        return found

    def _call(self, arguments):
        names = [argument.name for argument in self.schema.arguments if not argument.kwarg_only]
        positional = [arguments.pop(name) for name in names if name in arguments]
        return self.op(*positional, **arguments)

    def _product_in_float32(self, arguments):
        """cuBLAS sums 16-bit products in float32, and rounds once."""
        out = arguments.pop("out", arguments["self"] if self.written else None)
        dtype = arguments.get("out_dtype", self.tensors[0].dtype)
        operands = [tensor.float() for tensor in tensors_in(list(arguments.values()))]
        factors = {name: arguments[name] for name in ("alpha", "beta") if name in arguments}
        product = getattr(torch, self.name.rstrip("_"))(*operands, **factors)
        return product.to(dtype) if out is None else out.copy_(product)

    def returned(self, found):
        """What the caller gets, from the results of `compute` or `outline`."""
        returns, outs = self.schema.returns, self.outs
        for out, value in zip(tensors_in(outs), tensors_in(found), strict=False):
            _resized(out, value.shape)
        if not returns:
            return None
        if outs and len(returns) <= len(outs) and returns[0].alias_info:
            return outs[0] if len(returns) == 1 else tuple(outs)
        moved = each(self._on_device, found)
        return tuple(moved) if isinstance(found, tuple) else moved

    def _on_device(self, value):
        if not isinstance(value, Tensor):
            return value
        out = torch.empty_strided(
            value.shape, value.stride(), dtype=value.dtype, device=self.device
        )
        if not value.is_meta:
            as_cpu(out).copy_(value)
        return out

    def compute_into(self, returned):
        """For work that was put off, whose results the caller has been given already."""
        found = self.compute()
        if not self.written:
            for out, value in zip(tensors_in(returned), tensors_in(found), strict=True):
                as_cpu(out).copy_(value)
