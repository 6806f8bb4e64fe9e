"""On a GPU, a patched model finds its ignored rows on the host."""

from unittest import mock

import pytest
import torch

import fusestep
from fusestep.hf.host_labels import send_to_host
from fusestep.loss.linear import gemms
from tests.hf.models import batch, loss_and_grads, tiny


@pytest.fixture
def stream(monkeypatch):
    """Stands in for CUDA's, and makes every tensor claim to be there."""
    stream = mock.Mock(capturing=False)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: stream.capturing)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    return stream


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_the_layers_are_queued_between_the_copy_and_the_wait(stream, family):
    model = fusestep.hf.patch(tiny(family))
    stream.reset_mock()
    model.base_model.register_forward_pre_hook(lambda *_: stream.layers_begin() and None)
    model.base_model.register_forward_hook(lambda *_: stream.layers_end() and None)
    model(**batch())
    order = [name for name, *_ in stream.mock_calls]
    assert order == ["record_event", "layers_begin", "layers_end", "record_event().synchronize"]


def test_labels_that_were_changed_meanwhile_are_not_taken_from_the_copy(stream):
    labels = torch.arange(6).view(2, 3)
    on_host = send_to_host(labels).on_host
    for other in (labels.T, labels[1:], labels.clone()):
        assert on_host(other) is other
    assert on_host(labels.add_(1)) is labels
    assert [name for name, *_ in stream.mock_calls] == ["record_event"]


def test_nothing_waits_while_a_graph_is_captured(stream):
    stream.capturing = True
    assert fusestep.hf.patch(tiny())(**batch()).logits is None
    assert not stream.mock_calls


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_ignored_rows_skip_the_gemms_on_gpu(monkeypatch):
    stock, inputs = tiny().cuda(), {name: value.cuda() for name, value in batch().items()}
    expected = loss_and_grads(stock, inputs)
    multiply = mock.Mock(wraps=gemms.multiply)
    monkeypatch.setattr(gemms, "multiply", multiply)
    found = loss_and_grads(fusestep.hf.patch(stock), inputs)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
    logits = multiply.call_args_list[0].args[0]
    assert len(logits) == (inputs["labels"][:, 1:] != -100).sum() < inputs["labels"].numel()
