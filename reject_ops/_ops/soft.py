"""The kernels for soft targets on logits: probabilities, or a few weighted labels a row."""

from torch import Tensor

from .._kernels.native import Task
from . import whole_rows
from .routes import Engine


def serves(task: Task) -> bool:
    return True


def loss(engine: Engine, logits: Tensor, task: Task, inplace: bool = False) -> Tensor:
    return whole_rows.definition(logits, task)
