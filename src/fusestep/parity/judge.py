"""Decides whether the converted and fused results agree with Paddle's, and if not, who is right."""

from typing import NamedTuple

import numpy as np

from .configs import Call
from .exact import evaluate
from .verdicts import Outcome, Settings, Verdict

Arrays = dict[str, np.ndarray]


class Tolerance(NamedTuple):
    atol: float
    rtol: float


# The default atol is multiplied by the size of the terms that make up the result, since the
# gradient of a mean over a million rows would hide under any fixed one.
DEFAULT_TOLERANCES = {"float32": Tolerance(1e-6, 2e-5), "float64": Tolerance(2e-15, 1e-13)}


def _differences(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """NaN equals NaN, and is infinitely far from anything else."""
    if np.isfinite(found).all() and np.isfinite(expected).all():
        return np.abs(found - expected.astype(np.float64))
    same = (found == expected) | (np.isnan(found) & np.isnan(expected))
    gaps = np.abs(found.astype(np.float64) - expected)
    return np.where(same, 0, np.where(np.isnan(gaps), np.inf, gaps))


def _largest_error(found: np.ndarray, expected: np.ndarray) -> float:
    return float(_differences(found, expected).max(initial=0))


def _compare(
    found: np.ndarray, paddle: np.ndarray, limit: Tolerance
) -> tuple[bool, dict[str, float]]:
    """Whether they agree, and the largest errors, relative to the larger of the two values."""
    gaps = _differences(found, paddle)
    magnitude = np.nan_to_num(np.abs(found), nan=0, posinf=0)
    larger = np.fmax(np.fmax(magnitude, np.abs(paddle)), np.finfo(found.dtype).tiny)
    larger = np.minimum(larger, np.finfo(found.dtype).max / 2)
    errors = {"abs": gaps, "rel": gaps / larger, "ulp": gaps / np.spacing(larger)}
    agree = bool((gaps <= limit.atol + limit.rtol * magnitude).all())
    return agree, {kind: float(values.max(initial=0)) for kind, values in errors.items()}


def _nearer_float64(side: str, got: np.ndarray, paddle: np.ndarray, exact: np.ndarray) -> str:
    gaps = {"Paddle": _largest_error(paddle, exact), side: _largest_error(got, exact)}
    nearer, farther = sorted(gaps, key=gaps.__getitem__)
    return f"{nearer} is nearer float64 ({gaps[nearer]:.3g} against {gaps[farther]:.3g})"


def judge_results(
    call: Call, arrays: Arrays, upstream: np.ndarray, results: dict[str, Arrays], settings: Settings
) -> Outcome:
    expected = results.pop("Paddle")
    x = arrays["input"]
    options = dict(call.options)
    if call.function == "softmax_with_cross_entropy":
        options["reduction"] = "none"
    mean = options.get("reduction", "mean") == "mean"
    classes = x.shape[options.get("axis", -1)]
    # With no classes, Paddle's losses for hard labels are uninitialised memory.
    undefined = classes == 0 and not mean and arrays["label"].dtype.kind == "i"
    floats = [a.dtype for name, a in arrays.items() if name != "label"]
    default = DEFAULT_TOLERANCES[min(floats, key=lambda dtype: dtype.itemsize).name]
    gradient_size = np.abs(upstream).max(initial=0) / (
        max(x.size // max(classes, 1), 1) if mean else 1
    )
    finite = np.nan_to_num(expected["gradient"], posinf=0, neginf=0)
    sizes = {"gradient": max(gradient_size, np.abs(finite).max(initial=0))}

    outcome = Outcome(Verdict.PASS)
    problems = []
    for side, result in results.items():
        for name, want in expected.items():
            got = result.get(name)
            if got is None or (got.shape, got.dtype) != (want.shape, want.dtype):
                described = "missing" if got is None else f"{got.dtype}{list(got.shape)}"
                problems.append(
                    f"{side} {name} is {described}, Paddle's {want.dtype}{list(want.shape)}"
                )
                continue
            if undefined and name == "loss":
                continue
            limit = Tolerance(
                default.atol * sizes.get(name, 1) if settings.atol is None else settings.atol,
                default.rtol if settings.rtol is None else settings.rtol,
            )
            agree, errors = _compare(got, want, limit)
            outcome.errors[f"{side} {name}"] = errors
            if not agree:
                problem = f"{side} {name} differs by {errors['abs']:.3g} "
                problem += f"(relative {errors['rel']:.3g}, {errors['ulp']:.3g} ULP)"
                if x.size:
                    exact = evaluate(x, arrays["label"], arrays.get("weight"), upstream, options)
                    problem += f"; {_nearer_float64(side, got, want, exact[name])}"
                problems.append(problem)
    if problems:
        outcome.verdict = Verdict.ACCURACY_ERROR
        outcome.detail = "\n".join(problems)
    return outcome
