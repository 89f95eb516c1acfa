"""What the three scripts train, and how they report."""

import json
import os

import torch
import torch.distributed as dist

torch.manual_seed(0)
X = torch.randn(64, 4)
Y = X.sum(1, keepdim=True)
DATA = [{"x": x, "labels": y} for x, y in zip(X, Y, strict=True)]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)
        )

    def forward(self, x, labels):
        return {"loss": (self.layers(x) - labels).square().mean()}


def report(model, **more):
    result = {
        "backend": dist.get_backend(),
        "size": dist.get_world_size(),
        "weights": torch.nn.utils.parameters_to_vector(model.parameters()).tolist(),
        "has_learnt": bool(model(X, Y)["loss"] < Model()(X, Y)["loss"] / 2),
    }
    os.write(1, f"\nresult {json.dumps(result | more)}\n".encode())
    dist.barrier()
    dist.destroy_process_group()
