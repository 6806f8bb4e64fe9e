"""The losses' cases: their inputs, their contenders and the least work that they could take."""

import importlib.util
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import ort
from ..loss import Head, cross_entropy, linear_cross_entropy
from ..loss.linear.gemms import default_gemm_dtype, multiply
from .outside import add_outside_peer
from .timing import OURS, Contender, Workload

EAGER = "torch eager"
COMPILED = "torch.compile"
LARGEST_COPY = 1 << 29  # bytes; far past any cache


class Setup(NamedTuple):
    device: str
    scale: float = 1.0
    compile: bool = True
    paddle: str | None = None  # interpreters
    onnxruntime: str | None = None
    huge_pages: bool = False

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.scale))

    @property
    def has_liger(self) -> bool:
        return self.device == "cuda" and importlib.util.find_spec("liger_kernel") is not None


def _liger() -> Any:
    """Imported only as the peer runs, so that a failure loses no more than that peer."""
    return importlib.import_module("liger_kernel.transformers")


def memory_bound(contenders: dict[str, Contender], traffic: int, footprint: int) -> Workload:
    """The copy touches as much memory as the case does, so that both meet the same caches."""
    source = torch.ones(min(footprint // 2, LARGEST_COPY) // 4)
    copy = torch.zeros_like(source)
    return Workload(contenders, lambda: copy.copy_(source), traffic / (2 * source.nbytes), traffic)


def differentiated(
    function: Callable[..., Tensor], leaves: list[Tensor], *others: Tensor
) -> Contender:
    def run() -> list[Tensor]:
        loss = function(*leaves, *others)
        return [loss, *torch.autograd.grad(loss, leaves)]

    return Contender(run)


def torch_peers(
    setup: Setup, function: Any, leaves: list[Tensor], *others: Tensor
) -> dict[str, Contender]:
    peers = {EAGER: differentiated(function, leaves, *others)}
    if setup.compile:
        torch.compiler.reset()
        peers[COMPILED] = differentiated(torch.compile(function, dynamic=False), leaves, *others)
    return peers


def _overwriting(function: Callable[..., Tensor], x: Tensor, target: Tensor) -> Contender:
    spare = torch.empty_like(x).requires_grad_()
    contender = differentiated(function, [spare], target)
    contender.before = lambda: spare.detach().copy_(x.detach())
    return contender


def loss(
    setup: Setup, shape: tuple[int, ...], dtype: torch.dtype = torch.float32, dense: bool = False
) -> Workload:
    shape = (setup.scaled(shape[0]), *shape[1:])
    x = torch.randn(shape, dtype=dtype).mul_(3).requires_grad_()
    target = torch.randint(shape[1], shape[:1] + shape[2:])
    if dense:
        target = torch.randn(shape, dtype=dtype).softmax(1)

    def stock(x: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(x, target)

    contenders = {
        OURS: differentiated(cross_entropy, [x], target),
        f"{OURS}, in place": _overwriting(
            lambda x, y: cross_entropy(x, y, inplace_backward=True), x, target
        ),
        **torch_peers(setup, stock, [x], target),
    }
    if setup.has_liger and x.ndim == 2 and not dense:
        contenders["Liger-Kernel"] = _overwriting(
            lambda x, y: _liger().LigerCrossEntropyLoss()(x, y), x, target
        )
    # Forward reads the inputs; backward reads them again and writes the gradient.
    workload = memory_bound(
        contenders, 3 * x.nbytes + 2 * target.nbytes, 2 * x.nbytes + target.nbytes
    )
    if dtype is not torch.float32:
        workload.tolerance = 3e-2  # torch rounds log_prob to 16 bits
    if setup.paddle and setup.device == "cpu" and dtype is torch.float32:
        add_outside_peer(workload, "Paddle", setup.paddle, x, target)
    return workload


def changing_loss(setup: Setup, rows: int, classes: int) -> Workload:
    """A call is eight batches. Their lengths, from half of `rows` up, differ from call to call."""
    rows = setup.scaled(rows)
    batches = 8
    x = torch.randn(rows, classes).mul_(3)
    target = torch.randint(classes, (rows,))

    def contender(function: Callable[..., Tensor]) -> Contender:
        draw = random.Random(0)

        def run() -> list[Tensor]:
            cuts = [draw.randint(0, rows // 4) for _ in range(batches // 2)]
            lengths = [*(rows - cut for cut in cuts), *(-(-rows // 2) + cut for cut in cuts)]
            for length in draw.sample(lengths, batches):
                results = None  # a training loop would have dropped them by now
                batch = x[:length].requires_grad_()
                results = differentiated(function, [batch], target[:length]).run()
            return list(results or ())

        return Contender(run)

    contenders = {OURS: contender(cross_entropy), EAGER: contender(F.cross_entropy)}
    if setup.compile:
        torch.compiler.reset()
        compiled = torch.compile(lambda x, y: F.cross_entropy(x, y), dynamic=True)
        contenders[COMPILED] = contender(compiled)
    mean_bytes = x.nbytes * 3 // 4
    return memory_bound(contenders, 3 * batches * mean_bytes, 2 * mean_bytes)


def onnxruntime_loss(setup: Setup, rows: int, classes: int) -> Workload:
    rows = setup.scaled(rows)
    x = torch.randn(rows, classes) * 3
    y = torch.randint(classes, (rows,))

    def ours() -> list[Tensor]:
        value, log_prob = ort.sparse_softmax_cross_entropy(x, y)
        return [value, ort.sparse_softmax_cross_entropy_grad(1.0, log_prob, y)]

    contenders = {OURS: Contender(ours)}
    contenders[EAGER] = differentiated(F.cross_entropy, [x.detach().requires_grad_()], y)
    workload = memory_bound(contenders, 4 * x.nbytes, 3 * x.nbytes)
    if setup.onnxruntime and setup.device == "cpu":
        add_outside_peer(workload, "ONNX Runtime", setup.onnxruntime, x, y)
    return workload


def hidden_and_head(
    rows: int, width: int, classes: int, dtype: torch.dtype = torch.float32
) -> list[Tensor]:
    x = torch.randn(rows, width, dtype=dtype, requires_grad=True)
    return [x, (torch.randn(classes, width, dtype=dtype) * 2 / width**0.5).requires_grad_()]


def gemm_bound(
    contenders: dict[str, Contender],
    x: Tensor,
    head: Tensor,
    projections: int = 1,
    gradients: int = 2,
) -> Workload:
    """The floor is the GEMMs alone: for the logits, the input's gradient and the head's."""
    x = x.detach()
    head = head.detach()
    logits = x @ head.T
    products = [(logits, x, head.T)] * projections
    backward = [(torch.zeros_like(x), logits, head), (torch.zeros_like(head), logits.T, x)]
    products += backward[:gradients]

    def gemms() -> None:
        for out, a, b in products:
            multiply(out, a, b, add=False)

    flops = 2 * len(products) * len(x) * head.numel()
    tolerance = 1e-4 if x.itemsize > 2 else 3e-2
    return Workload(contenders, gemms, flops=flops, tolerance=tolerance)


def linear_loss(
    setup: Setup,
    rows: int,
    width: int,
    classes: int,
    dtype: torch.dtype = torch.float32,
    masked: bool = False,
) -> Workload:
    rows = setup.scaled(rows)
    x, head = hidden_and_head(rows, width, classes, dtype)
    y = torch.randint(classes, (rows,))
    if masked:
        y[torch.randperm(rows)[: rows // 2]] = -100

    # The peers' best too: without the hardware, one bfloat16 call would take minutes.
    quick = default_gemm_dtype(dtype, dtype, torch.device(setup.device))

    def stock(x: Tensor, head: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(x.to(quick), head.to(quick)), y)

    contenders = {OURS: differentiated(linear_cross_entropy, [x, head], y)}
    contenders |= torch_peers(setup, stock, [x, head], y)
    if setup.has_liger:
        contenders["Liger-Kernel"] = differentiated(
            lambda x, head, y: _liger().LigerFusedLinearCrossEntropyLoss()(head, x, y),
            [x, head],
            y,
        )
    workload = gemm_bound(contenders, x[y != -100].to(quick), head.to(quick))
    workload.tolerance = 1e-4 if dtype is torch.float32 else 3e-2
    return workload


def adapted_loss(
    setup: Setup, rows: int, width: int, classes: int, rank: int, dtype: torch.dtype = torch.float32
) -> Workload:
    """LoRA on a frozen head."""
    x, head = hidden_and_head(setup.scaled(rows), width, classes, dtype)
    down = (torch.randn(rank, width, dtype=dtype) / width**0.5).requires_grad_()
    up = (torch.randn(classes, rank, dtype=dtype) / 10).requires_grad_()
    leaves = [x, down, up]
    others = (head.detach(), torch.randint(classes, x.shape[:1]))

    def ours(x: Tensor, down: Tensor, up: Tensor, head: Tensor, y: Tensor) -> Tensor:
        return linear_cross_entropy(torch.cat([x, F.linear(x, down)], -1), Head((head, up)), y)

    def stock(x: Tensor, down: Tensor, up: Tensor, head: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(x, head).addmm_(F.linear(x, down), up.T), y)

    contenders = {OURS: differentiated(ours, leaves, *others)}
    return gemm_bound(contenders | torch_peers(setup, stock, leaves, *others), x, head, gradients=1)
