"""`fusestep check`: each kernel against torch's own operations in float64."""

import functools
import math
import os
import platform
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import __version__
from ._kernels import missing_for_triton, use_backend
from ._kernels.contract import FLOAT_DTYPES
from ._kernels.cpu.build import instruction_set
from ._kernels.cpu.threads import thread_count
from .loss import (
    cross_entropy,
    divergence,
    linear_cross_entropy,
    linear_divergence,
    linear_log_probs,
    linear_top_k,
    log_probs,
)
from .loss.linear.gemms import PROCESSOR, default_gemm_dtype
from .optim import AdamW, Muon

Pairs = list[tuple[Any, ...]]  # found; expected, in float64; and perhaps the relative error allowed
CODE_STEP = 1 / 8  # of an 8-bit moment, which has 3 bits of mantissa
ALLOWED_ULPS = {2: 1, 4: 16, 8: 16}  # by element size: 16-bit results are rounded just once


def describe_device(device: str) -> str:
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"
    gemms = default_gemm_dtype(torch.bfloat16, torch.bfloat16, torch.device("cpu"))
    return (
        f"{platform.machine()} {PROCESSOR.get('cpu_name') or 'CPU'}, {instruction_set()}, "
        f"{thread_count()} threads, bfloat16 heads take {str(gemms).removeprefix('torch.')} GEMMs"
    )


def _with_gradients(
    function: Callable[..., Tensor], operands: list[Tensor], upstream: Tensor
) -> list[Tensor]:
    operands = [operand.detach().requires_grad_() for operand in operands]
    loss = function(*operands)
    return [loss.detach(), *torch.autograd.grad(loss, operands, upstream.to(loss.dtype))]


def _compare(ours: Any, exact: Any, operands: list[Tensor], rows: torch.Size) -> Pairs:
    upstream = torch.randn(rows)
    wide = [operand.double() for operand in operands]
    return list(
        zip(
            _with_gradients(ours, operands, upstream),
            _with_gradients(exact, wide, upstream),
            strict=True,
        )
    )


def _loss(dtype: torch.dtype, shape: tuple[int, ...], dense: bool = False) -> Pairs:
    x = (torch.randn(shape) * 4).to(dtype)
    weight = torch.rand(shape[1])
    labels = torch.randint(shape[1], shape[:1] + shape[2:])
    labels[1::4] = -100
    target = torch.randn(shape).softmax(1).to(dtype) if dense else labels
    options: Any = {"reduction": "none", "label_smoothing": 0.1 * dense}
    return _compare(
        lambda x: cross_entropy(x, target, weight, **options),
        lambda x: F.cross_entropy(
            x, target.double() if dense else target, weight.double(), **options
        ),
        [x],
        labels.shape,
    )


def _exact_scores(logits: Tensor, labels: Tensor, ids: Tensor) -> Tensor:
    log_prob = logits.log_softmax(-1)
    entropy = -(log_prob.exp() * log_prob).sum(-1, keepdim=True)
    at_label, selected = (log_prob.gather(1, columns) for columns in (labels[:, None], ids))
    return torch.cat([at_label, entropy, logits.logsumexp(-1, keepdim=True), selected], 1)


def _scores(dtype: torch.dtype, linear: bool = False) -> Pairs:
    operands = _exact_operands(dtype) if linear else [(torch.randn(9, 1003) * 4).to(dtype)]
    labels = torch.randint(203, (9,))
    ids = torch.randint(203, (9, 2))
    ours: Any = linear_log_probs if linear else log_probs
    return _compare(
        lambda *x: torch.column_stack(ours(*x, labels, temperature=2.0, ids=ids)[:4]),
        lambda *x: _exact_scores((F.linear(*x) if linear else x[0]) / 2, labels, ids),
        operands,
        torch.Size((9, 5)),
    )


def _exact_divergence(logits: Tensor, teacher: Tensor, beta: float) -> Tensor:
    s = logits.softmax(-1)
    t = teacher.double().softmax(-1)

    def kl(p: Tensor, q: Tensor) -> Tensor:
        return (p * (p / q).log()).sum(-1)

    if beta in (0, 1):
        return kl(s, t) if beta else kl(t, s)
    return beta * kl(t, s.lerp(t, beta)) + (1 - beta) * kl(s, s.lerp(t, beta))


def _divergence(dtype: torch.dtype, beta: float) -> Pairs:
    x = (torch.randn(5, 1003) * 3).to(dtype)
    teacher = x + torch.randn_like(x)
    return _compare(
        lambda x: divergence(x, teacher, beta=beta, reduction="none"),
        lambda x: _exact_divergence(x, teacher, beta),
        [x],
        torch.Size((5,)),
    )


def _linear_divergence(dtype: torch.dtype) -> Pairs:
    teacher = _exact_operands(dtype)
    logits = F.linear(*(operand.double() for operand in teacher))
    return _compare(
        lambda x, w: linear_divergence(x, w, teacher[0], teacher[1], beta=0.5),
        lambda x, w: _exact_divergence(x @ w.T, logits, 0.5).mean(),
        _exact_operands(dtype),
        torch.Size(),
    )


def _top_k(dtype: torch.dtype) -> Pairs:
    teacher = _exact_operands(dtype)
    top_k = linear_top_k(teacher[0], teacher[1], 5)
    expected = F.linear(*(operand.double() for operand in teacher)).log_softmax(-1)

    def few(log_probs: Tensor) -> Tensor:
        tail = log_probs.scatter(1, top_k.ids, -math.inf).logsumexp(1, keepdim=True)
        return torch.cat([log_probs.gather(1, top_k.ids), tail], 1)

    pairs = _compare(
        lambda x, w: linear_divergence(x, w, top_k, beta=0.5),
        lambda x, w: _exact_divergence(few(x @ w.T), few(expected), 0.5).mean(),
        _exact_operands(dtype),
        torch.Size(),
    )
    return [(top_k.log_probs, expected.topk(5).values), *pairs]


def _sampled_scores(dtype: torch.dtype) -> Pairs:
    """With a temperature for each row: over every class, and then over a support."""
    support = torch.rand(9, 203).argsort()[:, :6]
    temperature = 2.0 ** torch.randint(3, (9,))
    labels = support[:, 0]
    ids = support[:, 1:3]

    def ours(x: Tensor, w: Tensor) -> Tensor:
        call: Any = functools.partial(
            linear_log_probs, x, w, labels, temperature=temperature, ids=ids
        )
        return torch.column_stack([*call()[:4], *call(support=support)[:4]])

    def exact(x: Tensor, w: Tensor) -> Tensor:
        z = x @ w.T / temperature[:, None]
        places = torch.arange(3).expand(9, 3)
        kept = _exact_scores(z.gather(1, support), places[:, 0], places[:, 1:])
        return torch.column_stack([_exact_scores(z, labels, ids), kept])

    return _compare(ours, exact, _exact_operands(dtype), torch.Size((9, 10)))


def _exact_operands(dtype: torch.dtype) -> list[Tensor]:
    """A hidden state and a head, of halves and ones, so that 16-bit logits are exact."""
    return [(torch.randint(-2, 3, (rows, 16)) / 2).to(dtype) for rows in (9, 203)]


def _linear_loss(dtype: torch.dtype) -> Pairs:
    operands = _exact_operands(dtype)
    scratch = 2000 * dtype.itemsize
    labels = torch.randint(203, (9,))
    return _compare(
        lambda x, w: linear_cross_entropy(x, w, labels, max_scratch_bytes=scratch),
        lambda x, w: F.cross_entropy(x @ w.T, labels),
        operands,
        torch.Size(),
    )


def _adam(dtype: torch.dtype) -> Pairs:
    params = [torch.randn(size).to(dtype) for size in (5, 1031, 33_001)]
    wide = [p.to(torch.float64, copy=True) for p in params]
    ours = AdamW(params, 0.1, max_grad_norm=1.0)
    exact = torch.optim.AdamW(wide, 0.1)
    for _ in range(2):
        for p, w in zip(params, wide, strict=True):
            p.grad = torch.randn_like(p)
            w.grad = p.grad.to(torch.float64, copy=True)
        # torch's own norm is off by more than a float64 result may be.
        squares = torch.cat([p.grad for p in wide if p.grad is not None]).square()
        norm = squares.new_tensor(math.sqrt(math.fsum(squares.tolist())))
        torch.nn.utils.clip_grads_with_norm_(wide, 1.0, norm)
        ours.step()
        exact.step()
    assert ours.grad_norm is not None
    moments = [
        (ours.state[params[-1]][key], exact.state[wide[-1]][key])
        for key in ("exp_avg", "exp_avg_sq")
    ]
    return [(ours.grad_norm, norm), *zip(params, wide, strict=True), *moments]


def _lean_adam() -> Pairs:
    """Each step starts from the state that the last one left, so no rounding adds up."""
    param = torch.randn(41, 103).bfloat16()
    pairs = Pairs()
    ours = AdamW([param], 0.1, weight_update="split", state_dtype="8bit")
    for _ in range(3):
        state = {key: value.double() for key, value in ours.full_precision_state(param).items()}
        wide = state.pop("master")
        exact = torch.optim.AdamW([wide], 0.1)
        exact.state[wide] = state | {"step": state["step"].cpu()}
        param.grad = torch.randn_like(param)
        wide.grad = param.grad.double()
        ours.step()
        exact.step()
        found = ours.full_precision_state(param)
        pairs += [(found["master"], wide), (param.clone(), wide)]
        pairs += [(found[key], state[key], CODE_STEP) for key in ("exp_avg", "exp_avg_sq")]
    return pairs


def _tracked_adam() -> Pairs:
    """The average and the report. The second weight rests at the second step."""
    params = [torch.randn(size).bfloat16() for size in (33_001, 7)]
    pairs = Pairs()
    ours = AdamW(params, 0.1, ema_decay=0.75)
    masters = averages = [param.double() for param in params]
    for moving in (params, params[:1]):
        ours.zero_grad()
        grads = [torch.randn_like(param) for param in moving]
        for param, grad in zip(moving, grads, strict=True):
            param.grad = grad
        with ours.reporting() as report:
            ours.step()
        before = masters
        masters = [ours.full_precision_state(p, "master")["master"].double() for p in params]
        averages = [old.lerp(new, 0.25) for old, new in zip(averages, masters, strict=True)]
        pairs += [
            (report.grad_norm[0], grads[0].double().norm()),
            (report.update_norm[0], (masters[0] - before[0]).norm()),
            (report.weight_norm[0], masters[0].norm()),
        ]
    return [*pairs, *zip((ours.state[p]["ema"] for p in params), averages, strict=True)]


def _muon(dtype: torch.dtype, **options: Any) -> Pairs:
    """As `_lean_adam`. The weights start as small as a step, so that comparing them tests it."""
    params = [torch.randn(shape).to(dtype) / 64 for shape in ((103, 41), (9, 9))]
    pairs = Pairs()
    ours = Muon(params, 0.1, **options)
    for _ in range(2):
        states = [ours.full_precision_state(param) for param in params]
        for param in params:
            param.grad = torch.randn_like(param)
        ours.step()
        for param, state in zip(params, states, strict=True):
            assert param.grad is not None
            momentum = param.grad.double().lerp(state["momentum_buffer"].double(), 0.95)
            x = param.grad.double().lerp(momentum, 0.95)
            # The iteration acts on the singular values alone.
            left, values, right = torch.linalg.svd(x / x.norm(), full_matrices=False)
            for _ in range(5):
                values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
            rate = 0.1 * math.sqrt(x.shape[0] / x.shape[1])
            weight = 0.99 * state["master"].double() - rate * (left * values @ right)
            found = ours.full_precision_state(param)
            pairs.append((found["master"], weight, 2e-4 if param.is_cpu else 2e-2))
            in_bytes = options.get("state_dtype") == "8bit"
            pairs.append((found["momentum_buffer"], momentum, CODE_STEP if in_bytes else None))
    return pairs


def _checks() -> Iterator[tuple[str, Callable[[], Pairs]]]:
    kinds: dict[str, Callable[..., Pairs]] = {
        "cross-entropy, wide rows": functools.partial(_loss, shape=(5, 5003)),
        "cross-entropy, narrow rows": functools.partial(_loss, shape=(67, 9)),
        "cross-entropy, classes on axis 1": functools.partial(_loss, shape=(2, 7, 35)),
        "cross-entropy, dense target": functools.partial(_loss, shape=(5, 1001), dense=True),
        "Adam and gradient norm": _adam,
    }
    usual_dtypes_only: dict[str, Callable[..., Pairs]] = {
        "token scores": _scores,
        **{f"divergence at beta {b}": functools.partial(_divergence, beta=b) for b in (0, 0.5, 1)},
        "linear cross-entropy": _linear_loss,
        "linear token scores": functools.partial(_scores, linear=True),
        "linear divergence": _linear_divergence,
    }
    for name, check in (kinds | usual_dtypes_only).items():
        for dtype in FLOAT_DTYPES if name in kinds else (torch.float32, torch.bfloat16):
            yield f"{name}, {str(dtype).removeprefix('torch.')}", functools.partial(check, dtype)
    yield "top k, and the divergence from it, float32", functools.partial(_top_k, torch.float32)
    yield "support and temperatures, float32", functools.partial(_sampled_scores, torch.float32)
    yield "Adam, split master and 8-bit moments", _lean_adam
    yield "Adam, an average and a report", _tracked_adam
    yield "Muon, float32", functools.partial(_muon, torch.float32)
    lean = functools.partial(_muon, torch.bfloat16, weight_update="split", state_dtype="8bit")
    yield "Muon, split master and 8-bit momentum", lean


def _worst_share(pairs: Pairs) -> float:
    """The largest error, as a share of what is allowed. NaN counts as infinite."""
    shares = []
    for found, expected, *given in pairs:
        usual = ALLOWED_ULPS[found.element_size()] * torch.finfo(found.dtype).eps
        allowed = next(iter(given), None) or usual
        shares.append((found - expected).abs().max() / (allowed * expected.abs().max()))
    return torch.stack(shares).nan_to_num(torch.inf, torch.inf).max().item()


def _device_for(backend: str) -> str:
    if backend != "gpu":
        return "cpu"
    if missing := missing_for_triton():
        raise ValueError(f"the gpu back end cannot run: {missing}")
    if os.environ.get("TRITON_INTERPRET") == "1":
        return "cpu"
    if not torch.cuda.is_available():
        raise ValueError("there is no CUDA device: set TRITON_INTERPRET=1 to check without one")
    return "cuda"


def run_checks(backend: str | None) -> int:
    failures = total = 0
    print(f"fusestep {__version__}, torch {torch.__version__}, Python {platform.python_version()}")
    available = ["cpu", "gpu"] if torch.cuda.is_available() else ["cpu"]
    for name in [backend] if backend else available:
        device = _device_for(name)
        interpreted = "Triton's interpreter on " if (name, device) == ("gpu", "cpu") else ""
        print(f"Back end {name}: {interpreted}{describe_device(device)}")
        with use_backend(name), torch.device(device):
            for label, check in _checks():
                torch.manual_seed(0)
                share = _worst_share(check())
                total += 1
                failures += share > 1
                verdict = "MISMATCH" if share > 1 else "ok"
                print(f"  {verdict:8}  {label:46} error {share:4.0%} of allowed", flush=True)
    print(f"{total - failures} of {total} checks passed")
    return int(failures > 0)
