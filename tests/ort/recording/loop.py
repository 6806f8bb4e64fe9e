"""A user's training loop, for either `onnxruntime.training.api` or `fusestep.ort.training`."""

import time

import numpy as np

STEPS, MIDWAY = 6, 3


def load(api, folder, checkpoint="checkpoint"):
    state = api.CheckpointState.load_checkpoint(folder / checkpoint)
    module = api.Module(folder / "training_model.onnx", state, folder / "eval_model.onnx")
    return state, module, api.Optimizer(folder / "optimizer_model.onnx", module)


def train(api, folder, save_midway=None, resume_from=None):
    """Each step accumulates two batches. Gives what happened, as arrays by name."""
    state, module, optimizer = load(api, folder, resume_from or "checkpoint")
    schedule = api.LinearLRScheduler(optimizer, STEPS + 2, 2, 0.02)  # it warms up for 2 steps
    batches = np.load(folder / "batches.npz")
    inputs, targets = batches["inputs"], batches["targets"]
    first_loss, first_output = module.eval()(inputs[0], targets[0])
    losses, rates = [], []
    module.train()
    for step in range(MIDWAY if resume_from else 0, STEPS):
        losses += [module(inputs[i], targets[i])[0] for i in (2 * step, 2 * step + 1)]
        if step == 0:
            grads = {f"grad {n}": p.grad.copy() for n, p in state.parameters if p.requires_grad}
        rates.append(optimizer.get_learning_rate())
        optimizer.step()
        schedule.step()
        module.lazy_reset_grad()
        if save_midway and step + 1 == MIDWAY:
            state.properties["epoch"], state.properties["best"] = 2**40, 0.25
            state.properties["note"] = "héllo"
            api.CheckpointState.save_checkpoint(state, save_midway, include_optimizer_state=True)
    last_loss, last_output = module.eval()(inputs[1], targets[1])
    return {
        "losses": np.array(losses),
        "rates": np.array(rates),
        "first loss": first_loss,
        "first output": first_output,
        "last loss": last_loss,
        "last output": last_output,
        **({} if resume_from else grads),
        **{f"weight {name}": parameter.data.copy() for name, parameter in state.parameters},
    }


def one_step(api, folder):
    """The loss in each mode, and the gradients."""
    state, module, optimizer = load(api, folder)
    inputs = list(np.load(folder / "inputs.npz").values())
    found = {"evaluation loss": module.eval()(*inputs), "loss": module.train()(*inputs)}
    found |= {f"grad {n}": p.grad.copy() for n, p in state.parameters if p.requires_grad}
    optimizer.step()
    return found


def timer(api, folder):
    """A function that gives the milliseconds of a few steps."""
    batches = np.load(folder / "batches.npz")
    inputs = batches["inputs"][0], batches["targets"][0]
    _, module, optimizer = load(api, folder)

    def step():
        start = time.perf_counter()
        module(*inputs)
        optimizer.step()
        module.lazy_reset_grad()
        return 1000 * (time.perf_counter() - start)

    return lambda: [step() for _ in range(5)]


def assert_same_run(found, recorded):
    """To 1e-4 of each array's largest element. A resumed run has only the later steps."""
    is_resumed = "rates" in found and len(found["rates"]) < STEPS
    for key, array in found.items():
        if not (is_resumed and key.startswith("first")):
            expected = recorded[key][-len(array) :] if key in ("losses", "rates") else recorded[key]
            np.testing.assert_allclose(array, expected, 0, 1e-4 * abs(expected).max(), err_msg=key)
