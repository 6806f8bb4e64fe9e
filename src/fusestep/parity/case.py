"""Runs one call on the three sides. It imports Paddle, so only the worker process imports it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
import torch

from .. import paddle as dialect
from .configs import Call
from .inputs import draw, generator_for
from .judge import Arrays, judge_results
from .verdicts import Outcome, Settings, Verdict

Upstream = Callable[[tuple[int, ...], str], np.ndarray]

paddle.set_device("cpu")


class _ConversionError(Exception):
    pass


def _outputs(result: Any) -> tuple[Any, Arrays]:
    """The loss tensor, and every output as an array."""
    outputs = result if isinstance(result, tuple) else (result,)
    arrays = (output.detach().numpy() for output in outputs)
    return outputs[0], dict(zip(("loss", "softmax"), arrays, strict=False))


def _run_paddle(call: Call, arrays: Arrays, upstream: Upstream) -> Arrays:
    x, *others = (paddle.to_tensor(array) for array in arrays.values())
    x.stop_gradient = False
    result = getattr(paddle.nn.functional, call.function)(x, *others, **call.options)
    loss, found = _outputs(result)
    loss.backward(paddle.to_tensor(upstream(found["loss"].shape, found["loss"].dtype.name)))
    return {**found, "gradient": x.grad.numpy()}


def _run_torch(
    function: Callable[..., Any], call: Call, arrays: Arrays, upstream: Upstream
) -> Arrays:
    tensors = []
    for name, array in arrays.items():
        tensor = torch.from_numpy(array.copy())
        spaced = call.tensors[name].contiguous is False
        tensors.append(torch.stack([tensor, tensor], -1)[..., 0] if spaced else tensor)
    x = tensors[0].requires_grad_()
    result = function(*tensors)
    loss, found = _outputs(result)
    weights = torch.from_numpy(upstream(found["loss"].shape, found["loss"].dtype.name))
    return {**found, "gradient": torch.autograd.grad(loss, x, weights)[0].numpy()}


def _converted(call: Call, settings: Settings) -> Callable[..., Any]:
    try:
        namespace: dict[str, Any] = {}
        exec(settings.convert(call), namespace)  # the converter's own text, never the config's
        return namespace[call.function]
    except Exception as error:
        raise _ConversionError(error) from None


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def run_case(call: Call, settings: Settings) -> Outcome:
    random = generator_for(call, settings.seed)
    try:
        arrays = draw(call, random, settings.logit_ranges)
    except (ValueError, TypeError, OverflowError) as error:
        return Outcome(Verdict.INPUT_ERROR, _summary(error))
    upstream_seed = random.integers(2**63)

    def upstream(shape: tuple[int, ...], dtype: str) -> np.ndarray:
        values = np.random.default_rng(upstream_seed).uniform(-1, 1, shape)
        return np.asarray(values + np.sign(values) * 0.1, dtype)

    def fused(*tensors: torch.Tensor) -> Any:
        return getattr(dialect, call.function)(*tensors, **call.options)

    runs = {
        "Paddle": lambda: _run_paddle(call, arrays, upstream),
        "converted": lambda: _run_torch(_converted(call, settings), call, arrays, upstream),
        "fused": lambda: _run_torch(fused, call, arrays, upstream),
    }
    results: dict[str, Arrays] = {}
    refusals: dict[str, Exception] = {}
    for side, run in runs.items():
        try:
            results[side] = run()
        except Exception as error:
            if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
                return Outcome(Verdict.OUT_OF_MEMORY, f"{side}: {_summary(error)}")
            refusals[side] = error
    if refusals:
        return _judge_refusals(refusals, list(results))
    loss = results["Paddle"]["loss"]
    with np.errstate(all="ignore"):
        return judge_results(call, arrays, upstream(loss.shape, loss.dtype.name), results, settings)


def _judge_refusals(refusals: dict[str, Exception], accepted: list[str]) -> Outcome:
    side, error = next(iter(refusals.items()))
    if not accepted:
        return Outcome(Verdict.ALL_REJECTED, _summary(refusals["fused"]))
    verdict = Verdict.PADDLE_ERROR if side == "Paddle" else Verdict.TORCH_ERROR
    if isinstance(error, _ConversionError):
        verdict = Verdict.CONVERSION_FAILED
        error = error.args[0]
    return Outcome(verdict, f"{' and '.join(accepted)} ran, but {side} raised {_summary(error)}")
