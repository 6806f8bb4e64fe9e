"""FSDP2 with its shards on the host, against the same model without FSDP. For a new process."""

import contextlib
import copy
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

import fusestep

# Wide enough that a gradient's copy to the host takes a while.
WIDTH = {"cuda": 4096, "cpu": 128}


def train(model, batches, in_backward, **options):
    optimizer = fusestep.AdamW(model.parameters(), 0.01, eps=1e-3, **options)
    for batch in batches:
        with optimizer.step_in_backward() if in_backward else contextlib.nullcontext():
            model(batch).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


@mock.patch("fusestep.optim.in_backward.BUCKET_BYTES", 0)
def main(device, folder):
    backend = dist.get_default_backend_for_device(device)  # so nothing can reduce a CPU tensor
    dist.init_process_group(backend, f"file://{folder}/store", world_size=1, rank=0)
    mesh, width = init_device_mesh(device, (1,)), WIDTH[device]
    policy = CPUOffloadPolicy(pin_memory=device == "cuda")
    cases = [(True, {}), (False, {"state_dtype": "8bit"}), (False, {"max_grad_norm": 0.1})]
    for in_backward, options in cases:
        model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(3)))
        plain, batches = copy.deepcopy(model).to(device), torch.randn(3, 8, width, device=device)
        start = model[0].weight.detach().clone()
        for module in (*model, model):
            fully_shard(module, mesh=mesh, offload_policy=policy)
        optimizer = train(model, batches, in_backward, **options)
        train(plain, batches, False, **options)

        got, want = model[0].weight.to_local().detach(), plain[0].weight.detach().cpu()
        state = optimizer.state[model[0].weight].values()
        assert got.is_cpu and all(value.is_cpu for value in state)
        # A gradient's last bit changes the noise with which 8-bit moments are rounded.
        allowed = 0.1 if "state_dtype" in options else 1e-3
        assert (got - want).norm() < allowed * (want - start).norm(), options
    dist.destroy_process_group()
