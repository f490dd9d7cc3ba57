"""The job as people write it for `torchrun --max-restarts`. It saves at every multiple of PERIOD after BEGAN."""

import itertools
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from workload import BATCH_SIZE, ROWS, network, note_step, samples


def main(origin: float, period: float) -> None:
    # The launcher's store outlives a restart, with the addresses of the dead ranks in it.
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    attempt = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=attempt, rank=rank, world_size=size)
    model, data, done = torch.nn.parallel.DistributedDataParallel(network()), samples(), 0
    optimizer, checkpoint = torch.optim.AdamW(model.parameters()), Path("checkpoint.pt")
    if checkpoint.exists():
        state = torch.load(checkpoint)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["step"]
    saved = (time.time() - origin) // period
    for step in itertools.count(done + 1):
        rows = torch.randint(ROWS, (size, BATCH_SIZE // size), generator=torch.Generator().manual_seed(step))
        (features, target), began = data[rows[rank]], time.time()
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(features), target).backward()
        optimizer.step()
        note_step(step, began)
        if rank == 0 and (due := (time.time() - origin) // period) > saved:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, "draft.pt")
            os.replace("draft.pt", checkpoint)
            saved = due


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
