"""A tensorclass that workers can import."""

import tensordict
import torch


@tensordict.tensorclass
class Batch:
    x: torch.Tensor
