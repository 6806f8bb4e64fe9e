"""Token scores and divergences by their definitions, in whatever dtype they are given."""

import torch

from fusestep import Head


def head_logits(x, head):
    weight, bias, scale, softcap = head if isinstance(head, Head) else Head(head)
    weight = weight if torch.is_tensor(weight) else torch.cat(weight, 1)
    z = scale * torch.nn.functional.linear(x, weight, bias)
    return z if softcap is None else softcap * torch.tanh(z / softcap)


def _expectation(log_p, values):
    return (log_p.exp() * values.where(log_p.exp() != 0, 0)).sum(-1)


def torch_scores(x, target, *, temperature=1.0, ids=None, ignore_index=-100):
    live = target != ignore_index
    z = x.where(live[..., None], 0) / temperature
    log_p = z.log_softmax(-1)
    at_target = log_p.gather(-1, (target * live)[..., None])[..., 0]
    outputs = [o.where(live, 0) for o in (at_target, -_expectation(log_p, log_p), z.logsumexp(-1))]
    if ids is not None:
        real = (ids >= 0) & live[..., None]
        outputs.append(log_p.gather(-1, ids * real).where(real, 0))
    return outputs


def torch_divergence(
    x, teacher, *, beta=0.0, temperature=1.0, mask=None, reduction="mean", normalizer=None
):
    mask = x.new_ones(x.shape[:-1], dtype=torch.bool) if mask is None else mask.bool()
    s, t = (
        (y.to(x.dtype).where(mask[..., None], 0) / temperature).log_softmax(-1)
        for y in (x, teacher.detach())
    )
    if beta in (0, 1):
        rows = _expectation(s, s - t) if beta else _expectation(t, t - s)
    else:
        mixture = (beta * t.exp() + (1 - beta) * s.exp()).clamp(min=torch.finfo(x.dtype).tiny).log()
        rows = beta * _expectation(t, t - mixture) + (1 - beta) * _expectation(s, s - mixture)
    rows = rows.where(mask, 0)
    if reduction == "none":
        return rows
    return rows.sum() / (1 if reduction == "sum" else normalizer or mask.sum().clamp(min=1))


def with_gradients(function, leaves, used=None):
    """The differentiable outputs; then the gradients, under the same random upstream every time."""
    leaves = [leaf.detach().requires_grad_() for leaf in leaves]
    outputs = function(*leaves)
    outputs = [outputs] if torch.is_tensor(outputs) else [o for o in outputs[:4] if o is not None]
    chosen, generator = outputs if used is None else [outputs[i] for i in used], torch.Generator()
    upstreams = [torch.randn(o.shape, generator=generator, device="cpu").to(o) for o in chosen]
    return [o.detach() for o in outputs] + list(torch.autograd.grad(chosen, leaves, upstreams))


def assert_close_to_float64(ours, exact, leaves, ulps=16, used=None):
    """Each result, to `ulps` of its row's largest element; a 16-bit one is rounded just once."""
    found = with_gradients(ours, leaves, used)
    expected = with_gradients(exact, [leaf.double() for leaf in leaves], used)
    real = torch.promote_types(leaves[0].dtype, torch.float32)
    assert [t.dtype for t in found[-len(leaves) :]] == [leaf.dtype for leaf in leaves]
    assert {t.dtype for t in found[: -len(leaves)]} == {real}
    for got, want in zip(found, expected, strict=True):
        assert got.shape == want.shape
        if want.numel():
            size = (
                want.abs().nan_to_num(0, 0, 0).amax(-1, keepdim=True) if want.ndim else want.abs()
            )
            info = torch.finfo(got.dtype)
            room = ulps * torch.finfo(real).eps * size + info.tiny * info.eps
            room = room + (got.dtype is not real) * 0.5 * info.eps * want.abs()
            assert ((got == want) | ((got - want).abs() <= room)).all(), (
                ((got - want) / room).abs().max()
            )
