"""What must be true of a tensor before a kernel is given its address."""

from collections.abc import Iterable

import torch
from torch import Tensor

PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))


def span(tensor: Tensor) -> int:
    """The number of elements from the tensor's first to its last, in memory."""
    if tensor.is_contiguous() or tensor.numel() == 0:
        return tensor.numel()
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def extent(tensor: Tensor) -> tuple[int, int]:
    """Its first address, and the one after its last."""
    return tensor.data_ptr(), tensor.data_ptr() + span(tensor) * tensor.itemsize


def is_wrapper_type(kind: type[Tensor]) -> bool:
    """Whether it is a subclass that keeps its values elsewhere, and handles each op itself."""
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_wrapper(tensor: Tensor) -> bool:
    return is_wrapper_type(type(tensor))


def require_memory(name: str, tensor: Tensor) -> None:
    """Raise unless every element of `tensor` lies in real, allocated memory."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        found = "a nested tensor" if tensor.is_nested else tensor.layout
        raise TypeError(f"{name} must be a dense (strided) tensor, got {found}")
    if is_wrapper(tensor):
        raise TypeError(
            f"{name} is a {type(tensor).__name__}, which has no memory of its own: "
            "expected an ordinary tensor"
        )
    if tensor.is_meta:
        raise ValueError(f"{name} is on the meta device: expected a tensor that holds data")
    if not _has_values(name, tensor, tensor.is_contiguous()):
        raise ValueError(f"{name} is only marked as zeros, and has no memory: clone it first")


def readable(name: str, tensor: Tensor, *, strided: bool = False) -> Tensor:
    """A strided tensor's values in real memory; contiguous, unless they may be `strided`."""
    is_contiguous = tensor.is_contiguous()
    if tensor.is_neg() or not _has_values(name, tensor, is_contiguous):
        tensor = tensor.clone()
        require_memory(name, tensor)
    return tensor if strided or is_contiguous else tensor.contiguous()


def _has_values(name: str, tensor: Tensor, is_contiguous: bool) -> bool:
    """False if there is no address. torch only marks some zeros: the derivative of `sgn`, say."""
    before = tensor.storage_offset()
    held = tensor.untyped_storage().nbytes()
    if before:
        before *= tensor.itemsize
    own = tensor.nbytes if is_contiguous else span(tensor) * tensor.itemsize
    if own and held < before + own:
        raise ValueError(
            f"{name} needs {before + own} bytes of storage but has {held}: "
            "its memory was freed (as FSDP does outside a module's forward)"
        )
    return not own or tensor.data_ptr() != before


def require_writable(name: str, tensor: Tensor) -> None:
    if may_overlap(tensor):
        raise ValueError(
            f"{name} has elements that share memory (strides {tensor.stride()}), "
            "so it cannot be updated in place: clone it first"
        )
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError(f"{name} was made in inference mode: it cannot be updated")


def _axes_by_stride(tensor: Tensor) -> list[tuple[int, int]]:
    return sorted((step, n) for step, n in zip(tensor.stride(), tensor.shape, strict=True) if n > 1)


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one block of memory, in any order of the axes."""
    return tensor.is_contiguous() or (span(tensor) == tensor.numel() and not may_overlap(tensor))


def may_overlap(tensor: Tensor) -> bool:
    """False if no two elements share an address; true if they do, or it is hard to tell."""
    if tensor.is_contiguous():
        return False
    reach = 0
    for step, n in _axes_by_stride(tensor):
        if step <= reach:
            return True
        reach += step * (n - 1)
    return False


def same_order(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors of one shape place their elements alike."""
    return a.stride() == b.stride() or all(
        n == 1 or p == q for n, p, q in zip(a.shape, a.stride(), b.stride(), strict=True)
    )


def require_disjoint(tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Raise if two of these tensors, all about to be written, share memory."""
    extents = sorted(
        (str(t.device), *extent(t), index, name, t)
        for index, (name, t) in enumerate(tensors)
        if t.numel()
    )
    open_extents: list[tuple[str, int, str, Tensor]] = []
    for device, start, stop, _, name, tensor in extents:
        open_extents = [
            (its_device, its_stop, its_name, other)
            for its_device, its_stop, its_name, other in open_extents
            if its_device == device and its_stop > start
        ]
        for _, _, other_name, other in open_extents:
            if _share_bytes(other, tensor):
                raise ValueError(
                    f"{other_name} and {name} overlap in memory: expected separate buffers"
                )
        open_extents.append((device, stop, name, tensor))


def _share_bytes(first: Tensor, second: Tensor) -> bool:
    """For tensors whose extents intersect. Strided ones may interleave and still not touch."""
    if is_dense(first) and is_dense(second):
        return True
    start = first.data_ptr()
    stop = max(extent(t)[1] for t in (first, second))
    marks = torch.zeros(stop - start, dtype=torch.bool, device="cpu")

    def bytes_of(t: Tensor) -> Tensor:
        size = t.element_size()
        strides = (*(step * size for step in t.stride()), 1)
        return marks.as_strided((*t.shape, size), strides, t.data_ptr() - start)

    bytes_of(first).fill_(True)
    return bool(bytes_of(second).any())
