"""Train a byte-level language model under FSDP2, in bfloat16, and checkpoint it.

    torchrun --nproc-per-node 2 examples/sharded.py CHECKPOINT_FOLDER

Run it again, on any number of ranks, and it resumes.
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fusestep

CONTEXT, WIDTH, BATCH = 8, 64, 128


class NextByte(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(256, WIDTH // CONTEXT)
        self.body = torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.GELU())
        self.head = fusestep.LinearCrossEntropyLoss(WIDTH, 256)

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        return self.head(self.body(self.embedding(windows[:, :-1]).flatten(1)), windows[:, -1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=60)
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    model = NextByte().to(torch.bfloat16)
    fully_shard(model.head, mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer = fusestep.AdamW(model.parameters(), lr=0.01, max_grad_norm=1.0)

    first = 0
    if (options.folder / ".metadata").exists():
        saved = {"model": model.state_dict(), "step": 0}
        dcp.load(saved, checkpoint_id=options.folder)  # into the model's own tensors
        optimizer.load_distributed(model, options.folder)
        first = saved["step"]

    windows = torch.tensor(list("\n".join(topics.values()).encode())).unfold(0, CONTEXT + 1, 1)
    for step in range(first, first + options.steps):
        rows = torch.randint(len(windows), (BATCH,), generator=torch.Generator().manual_seed(step))
        loss = model(windows[rows[rank::ranks]].to(device))
        loss.backward()
        optimizer.step()  # clips by the norm over all the shards
        optimizer.zero_grad()
        if rank == 0 and step % 20 == 0:
            print(f"step {step:4}  loss {loss.item():.3f}  gradient norm {optimizer.grad_norm:.3f}")
    weights, state = get_state_dict(model, optimizer)
    saved = {"model": weights, "optimizer": state, "step": first + options.steps}
    dcp.save(saved, checkpoint_id=options.folder)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
