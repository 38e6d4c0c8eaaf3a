"""When backward may write the gradient over the logits."""

import torch
from torch import Tensor

from .._core import torch_internals as internals
from .._kernels.outputs import MAX_DIMS


def _overlaps(tensor: Tensor) -> bool:
    """True unless the strides prove that every entry has an address of its own."""
    extent = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < extent:
            return True
        extent += stride * (size - 1)
    return False


def is_possible(logits: Tensor) -> bool:
    """Asked in forward. Under saved-tensor hooks, autograd would not notice the change."""
    return not (
        internals.base_of(logits).is_leaf
        or internals.has_saved_tensor_hooks()
        or logits.dim() > MAX_DIMS
        or _overlaps(logits)
    )


def claim(logits: Tensor) -> bool:
    """Asked in backward. From here on, autograd refuses any other use of these logits.

    They are still spared if they have an alias, since autograd cannot see one that a compiled
    graph or a hook has saved.
    """
    if internals.graph_is_retained():
        return False
    torch.autograd.graph.increment_version(logits)
    return not internals.has_aliases(logits)
