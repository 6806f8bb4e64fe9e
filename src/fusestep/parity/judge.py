"""Decides whether the converted and fused results agree with Paddle's, and if not, who is right."""

import numpy as np

from .calls import Call
from .compare import DEFAULT_TOLERANCES, Tolerance, compare, largest_error
from .exact import evaluate
from .settings import Settings
from .verdicts import Outcome, Verdict

Arrays = dict[str, np.ndarray]


def _nearer_float64(side: str, got: np.ndarray, paddle: np.ndarray, exact: np.ndarray) -> str:
    gaps = {"Paddle": largest_error(paddle, exact), side: largest_error(got, exact)}
    nearer, farther = sorted(gaps, key=gaps.__getitem__)
    return f"{nearer} is nearer float64 ({gaps[nearer]:.3g} against {gaps[farther]:.3g})"


def judge_results(
    call: Call, arrays: Arrays, upstream: np.ndarray, results: dict[str, Arrays], settings: Settings
) -> Outcome:
    expected = results.pop("Paddle")
    x, options = arrays["input"], dict(call.options)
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

    outcome, problems = Outcome(Verdict.PASS), []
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
            agree, errors = compare(got, want, limit)
            outcome.errors[f"{side} {name}"] = errors
            if not agree:
                problem = f"{side} {name} differs by {errors['abs']:.3g} "
                problem += f"(relative {errors['rel']:.3g}, {errors['ulp']:.3g} ULP)"
                if x.size:
                    exact = evaluate(x, arrays["label"], arrays.get("weight"), upstream, options)
                    problem += f"; {_nearer_float64(side, got, want, exact[name])}"
                problems.append(problem)
    if problems:
        outcome.verdict, outcome.detail = Verdict.ACCURACY_ERROR, "\n".join(problems)
    return outcome
