"""A model that two processes shard with FSDP, and save with `torch.distributed.checkpoint`."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tools.fixtures.miniatures import IMAGES, timm_vit


def save(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group(
        "gloo", f"file://{folder}/meeting", rank=rank, world_size=2
    )
    model = fully_shard(timm_vit(), mesh=init_device_mesh("cpu", (2,)))
    state = {"model": model.state_dict(), "optimizer": {"lr": 0.1}, "iteration": 500}
    dcp.save(state, checkpoint_id=folder / "ckpt/500")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    torch.multiprocessing.start_processes(save, [folder], nprocs=2, start_method="fork")
    torch.save(timm_vit()(IMAGES).detach(), folder / "expected.pt")
