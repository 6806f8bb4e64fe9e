"""Independent float64 answers, and comparisons in units of the last place."""

import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import torch
import torch.nn.functional as F

from fusestep.bench.timing import Contender, peak_bytes

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared" / "reference"
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]


def working(dtype):
    return torch.float64 if dtype is torch.float64 else torch.float32


def assert_ulps(actual, expected, ulps, *, scale=None):
    """|error| <= ulps * eps * (|expected| + scale), where eps is that of `actual`'s dtype."""
    assert actual.shape == expected.shape
    info = torch.finfo(actual.dtype)
    got, want = actual.detach().double(), expected.detach().double()
    room = ulps * info.eps * (want.abs() + (0 if scale is None else scale))
    room = room + info.smallest_normal * (info.eps if actual.dtype is torch.float16 else 1)
    good = ((got - want).abs() <= room) & want.isfinite()
    good |= (got == want) | (got.isnan() & want.isnan())
    if not good.all():
        worst = ((got - want).abs() / room).nan_to_num(1e30).masked_fill(good, 0).argmax()
        raise AssertionError(
            f"{int((~good).sum())} of {good.numel()} differ by over {ulps} ULP; "
            f"worst: {got.flatten()[worst].item()!r}, expected {want.flatten()[worst].item()!r}"
        )


def torch_loss(
    x,
    target,
    weight=None,
    *,
    dim=None,
    ignore_index=-100,
    reduction="mean",
    label_smoothing=0.0,
    sample_weight=None,
    normalizer=None,
    logit_scale=1.0,
    softcap=None,
    z_loss=0.0,
    core=F.cross_entropy,
):
    """`F.cross_entropy` in `x`'s dtype, with the extra options built around it."""
    dim = min(1, x.ndim - 1) if dim is None else dim
    z = (x * logit_scale).movedim(dim, -1)
    z = z if softcap is None else softcap * torch.tanh(z / softcap)
    shape, z = z.shape[:-1], z.reshape(z.shape[:-1].numel(), z.shape[-1])
    weight = None if weight is None else weight.to(x.dtype)
    if target.is_floating_point():
        target = target.to(x.dtype).movedim(dim, -1).reshape(z.shape)
        live = share = z.new_ones(len(z))
    else:
        target = target.reshape(-1).long()
        live = share = (target != ignore_index).to(x.dtype)
        if weight is not None:
            share = live * weight[target * live.long()]
    losses = core(
        z,
        target,
        weight,
        ignore_index=ignore_index,
        reduction="none",
        label_smoothing=label_smoothing,
    )
    if z_loss:
        losses = losses + z_loss * live * z.logsumexp(-1).square()
    if sample_weight is not None:
        sample_weight = sample_weight.reshape(-1).to(x.dtype)
        losses, share = losses * sample_weight, share * sample_weight
    if reduction == "mean":
        return losses.sum() / (share.sum() if normalizer is None else normalizer)
    return losses.sum() if reduction == "sum" else losses.view(shape)


def loss_and_grad(function, x, *args, upstream=None, **options):
    x = x.detach().requires_grad_()
    loss = function(x, *args, **options)
    upstream = torch.ones_like(loss) if upstream is None else upstream.to(loss.dtype)
    return loss.detach(), torch.autograd.grad(loss, x, upstream)[0]


def assert_loss_matches_torch(function, x, target, weight=None, **options):
    """Loss and gradient, under a random upstream gradient, against torch in float64."""
    upstream = torch.randn_like(torch_loss(x.double(), target, weight, **options)).float()
    want, want_grad = loss_and_grad(
        torch_loss, x.double(), target, weight, upstream=upstream, **options
    )
    loss, grad = loss_and_grad(function, x, target, weight, upstream=upstream, **options)
    assert (loss.dtype, grad.dtype) == (working(x.dtype), x.dtype)
    if x.numel() == 0:
        torch.testing.assert_close(loss.double(), want, equal_nan=True)
        return
    # Rounding z - max(z) costs up to |z| ULP of the probability, in torch too.
    reach = 1 + x.nan_to_num(0, 0, 0).abs().max().item() * abs(options.get("logit_scale", 1))
    transformed = "softcap" in options or "logit_scale" in options
    oracle_noise = 4 if x.dtype is torch.float64 else 1e-8
    assert_ulps(loss, want, 4 * reach if transformed else 8, scale=oracle_noise)
    # The gradient is m p - q, so its rounding error scales with q however small the difference.
    ulps = 8 + (4 if transformed else 2) * reach
    q = loss_and_grad(
        torch_loss, x.double(), target, weight, upstream=upstream, core=_target_term, **options
    )[1].abs()
    if x.dtype.itemsize == 2:  # float32 arithmetic, then one rounding
        ratio = ulps * torch.finfo(torch.float32).eps / (0.5 * torch.finfo(x.dtype).eps)
        assert_ulps(grad, want_grad, 0.5 * (1 + ratio), scale=q * ratio)
    else:
        assert_ulps(grad, want_grad, ulps, scale=q)


def _target_term(z, target, weight, *, ignore_index, reduction, label_smoothing):
    live = 1
    if not target.is_floating_point():
        live = target != ignore_index
        target = F.one_hot(target * live, z.shape[1]).to(z.dtype)
    q = target * (1 - label_smoothing) + label_smoothing / z.shape[1]
    return live * (z * (q if weight is None else q * weight)).sum(1)


def run_python(code, *arguments, timeout=240, check=True, **environment):
    """Runs code in a new process. An environment value of None removes the variable."""
    paths = os.pathsep.join([str(ROOT / "src"), str(ROOT)])
    merged = {**os.environ, "PYTHONPATH": paths, **environment}
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        env={name: str(value) for name, value in merged.items() if value is not None},
        capture_output=True,
        text=True,
        timeout=timeout * int(os.environ.get("FUSESTEP_TEST_SLOWDOWN", 1)),  # for an emulator
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


@contextlib.contextmanager
def no_waiting():
    """Whatever would wait for the GPU raises instead."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def torch_peak_bytes(run):
    """The most that torch holds during the call, beyond what it held before."""
    return peak_bytes(Contender(run), "cpu")
