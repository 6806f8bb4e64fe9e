import math

import pytest
import torch

from fusestep import CrossEntropyLoss, cross_entropy


@pytest.mark.parametrize("label", [5, -2, 2**40])
@pytest.mark.parametrize("rows", [2, 40])
def test_a_label_out_of_range(backend, label, rows):
    x, y = torch.randn(rows, 5), torch.zeros(rows, dtype=torch.int64)
    if x.is_cuda:
        pytest.skip("a device-side assertion ends the process; see test_gpu_hardware.py")
    y[-1] = label
    error, message = IndexError, rf"label {label} at position \[{rows - 1}\].*\[0, 5\)"
    if backend == "gpu":
        error, message = RuntimeError, "out of bounds"
    with pytest.raises(error, match=message):
        cross_entropy(x, y)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"input": [[1.0]]}, TypeError, "input is a list"),
        ({"input": torch.ones(4, 5).long()}, TypeError, "input has dtype torch.int64"),
        ({"input": torch.ones(4, 5).to_sparse()}, TypeError, "input is sparse"),
        ({"input": torch.ones(())}, ValueError, "input has no dimensions"),
        ({"target": torch.ones(3).long()}, ValueError, r"target has shape \[3\]: expected \[4\]"),
        ({"target": torch.ones(4)}, ValueError, r"target is torch.float32 with shape \[4\]"),
        ({"target": torch.ones(4).bool()}, TypeError, "target has dtype torch.bool"),
        ({"target": torch.ones(4, device="meta").long()}, ValueError, "target is on meta"),
        ({"target": torch.ones(4, 5), "ignore_index": 0}, ValueError, "ignore_index is 0"),
        ({"weight": torch.ones(4)}, ValueError, r"weight has shape \[4\]: expected \[5\]"),
        ({"sample_weight": torch.ones(5)}, ValueError, r"sample_weight has shape \[5\]"),
        ({"reduction": "avg"}, ValueError, "reduction is 'avg'"),
        ({"ignore_index": 1.5}, TypeError, "ignore_index is 1.5"),
        ({"label_smoothing": 1.1}, ValueError, "label_smoothing is 1.1"),
        ({"label_smoothing": math.nan}, ValueError, "label_smoothing is nan"),
        ({"dim": 2}, IndexError, "dim is 2"),
        ({"softcap": 0}, ValueError, "softcap is 0"),
        ({"z_loss": -1}, ValueError, "z_loss is -1"),
        ({"logit_scale": torch.ones((), requires_grad=True)}, TypeError, "logit_scale is a Tensor"),
        ({"normalizer": 2, "reduction": "sum"}, ValueError, "normalizer replaces the mean"),
        ({"normalizer": torch.ones(2)}, ValueError, r"normalizer has shape \[2\]"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        cross_entropy(**{"input": torch.ones(4, 5), "target": torch.ones(4).long(), **change})


def test_the_module_checks_its_options_at_once():
    with pytest.raises(ValueError, match="softcap is -1"):
        CrossEntropyLoss(softcap=-1)


@pytest.mark.parametrize("name", ["input", "target", "weight", "sample_weight"])
@pytest.mark.parametrize("before_forward", [False, True])
def test_freed_storage(name, before_forward):
    arguments = {"input": torch.ones(4, 5, requires_grad=True), "target": torch.ones(4).long()}
    arguments |= {"weight": torch.ones(5), "sample_weight": torch.ones(4)}
    loss = cross_entropy(**arguments)
    arguments[name].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=f"^{name} needs .* freed"):
        cross_entropy(**arguments) if before_forward else loss.backward()
