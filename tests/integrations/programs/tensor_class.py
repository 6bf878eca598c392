"""In a module of its own, so that pickle finds the class and only its test imports tensordict."""

import torch
from tensordict import tensorclass


@tensorclass
class Step:
    id: torch.Tensor
    action: torch.Tensor
    task: str
