"""torch.amp.GradScaler by both of its protocols, and the libraries that sit on it."""

import copy
import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fusestep
from fusestep._kernels import use_backend
from fusestep._kernels.reference import sums


@pytest.mark.parametrize(
    ("dtype", "fused", "unscale"),
    [(torch.float32, fused, unscale) for fused in (None, True) for unscale in (False, True)]
    + [(torch.float16, None, unscale) for unscale in (False, True)],
    ids=str,
)
@pytest.mark.parametrize("max_grad_norm", [None, 0.5])
def test_scaled_steps_equal_plain_ones_and_overflows_change_nothing(
    backend, dtype, fused, unscale, max_grad_norm
):
    param = torch.randn(50).to(dtype).requires_grad_()
    if unscale:
        param.grad_dtype = torch.float32  # GradScaler refuses to unscale float16 gradients
    wide = param.detach().double()
    ours = fusestep.AdamW([param], 0.1, eps=0.1, fused=fused, max_grad_norm=max_grad_norm)
    theirs = torch.optim.AdamW([wide], 0.1, eps=0.1)
    assert ours._step_supports_amp_scaling == (bool(fused) or dtype is torch.float16)
    scaler = torch.amp.GradScaler(param.device.type, init_scale=1024)

    for overflow in (False, True, False, False):
        slope = torch.randn(50).half().float()
        ours.zero_grad()
        scaler.scale((param * slope).sum()).backward()
        if overflow:
            param.grad[7] = math.inf
        before, scale = copy.deepcopy((param.data, ours.state[param])), scaler.get_scale()
        if unscale:
            scaler.unscale_(ours)
        scaler.step(ours)
        scaler.update()
        assert ours.step_skipped.item() == overflow
        if overflow:
            torch.testing.assert_close((param.data, ours.state[param]), before, atol=0, rtol=0)
            assert scaler.get_scale() == scale / 2
            continue
        wide.grad = slope.double()
        if max_grad_norm:
            norm = torch.nn.utils.clip_grad_norm_([wide], max_grad_norm)
            torch.testing.assert_close(ours.grad_norm, norm.float())
        theirs.step()
        torch.testing.assert_close(ours.state[param].get("master", param), wide.float())


class NoFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if getattr(result, "dtype", None) is torch.float64:
            raise TypeError("this device has no float64")
        return result


def test_clipping_and_unscaling_on_a_device_without_float64(monkeypatch):
    """The CPU plays such a device, as MPS is one: it must find that out by asking."""
    param = torch.randn(50, requires_grad=True)
    wide, slope = param.detach().double(), torch.randn(50)
    ours = fusestep.AdamW([param], 0.1, eps=0.1, fused=True, max_grad_norm=0.5)
    param.grad, ours.grad_scale, ours.found_inf = slope * 8, torch.tensor(8.0), torch.tensor(0.0)
    monkeypatch.setattr(sums, "_HAVE_FLOAT64", ())
    monkeypatch.setattr(sums, "_probed_widest_dtype", sums._probed_widest_dtype.__wrapped__)
    with use_backend("reference"), NoFloat64():
        ours.step()
    wide.grad = slope.double()
    norm = torch.nn.utils.clip_grad_norm_([wide], 0.5)
    torch.optim.AdamW([wide], 0.1, eps=0.1).step()
    torch.testing.assert_close((param, ours.grad_norm), (wide.float(), norm.float()))


def test_accelerate_sees_a_skip_and_holds_the_schedule():
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(True)
    accelerator = accelerate.Accelerator(cpu=True)
    accelerator.scaler = torch.amp.GradScaler("cpu")  # it makes one by itself only on a GPU
    model = torch.nn.Linear(3, 1)
    optimizer = fusestep.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    model, optimizer, schedule = accelerator.prepare(model, optimizer, schedule)
    seen = []
    for size in (1, math.inf, 1):
        optimizer.zero_grad()
        accelerator.backward(model(torch.ones(3)).sum() * size)
        optimizer.step()
        schedule.step()
        seen.append((accelerator.optimizer_step_was_skipped, schedule.scheduler.last_epoch))
    accelerate.state.AcceleratorState._reset_state(True)
    assert seen == [(False, 1), (True, 1), (False, 2)]


@pytest.mark.filterwarnings("ignore")
def test_lightning_clips_under_float16_mixed_precision():
    lightning = pytest.importorskip("lightning.pytorch")

    class Regression(lightning.LightningModule):
        def __init__(self, kind):
            super().__init__()
            torch.manual_seed(0)
            self.kind, self.layer = kind, torch.nn.Linear(4, 1)

        def training_step(self, batch):
            return self.layer(batch).float().square().mean()

        def configure_optimizers(self):
            return self.kind(
                self.parameters(), lr=0.1, eps=0.5
            )  # with so large an eps, clipping shows

    def fit(kind, clip):
        scaler = torch.amp.GradScaler("cpu", init_scale=8)
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=1,
            gradient_clip_val=clip,
            plugins=[lightning.plugins.MixedPrecision("16-mixed", "cpu", scaler)],
            barebones=True,
        )
        model = Regression(kind)
        trainer.fit(model, torch.utils.data.DataLoader(torch.arange(24.0).view(6, 4), 2))
        return model.layer.weight

    torch.testing.assert_close(fit(fusestep.AdamW, 1.0), fit(torch.optim.AdamW, 1.0))
    assert not torch.allclose(fit(fusestep.AdamW, 1.0), fit(fusestep.AdamW, None), atol=1e-3)
