"""`reject_loss` as one operator, its checks included, for Dynamo.

Dynamo guards every function and global that it traces, and tests them all at each call. On a small
loss that takes longer than the kernels. Under this operator the checks run once, when compiling.
"""

import builtins
import json

from torch import Tensor

from .._core.arguments import scalar_tensor
from .._core.objective import LossOptions
from .._core.torch_internals import is_exporting, is_transformed
from .._core.tracing import varies_when_compiled
from . import logits, losses, operators, sources
from .operators import REVISION
from .packing import encode
from .routes import FUSED

_CONSTANTS = (int, float, str, bool, type(None))


@operators.kernel(
    "fail", "(Tensor like, str kind, str message) -> Tensor", lambda like, *_: like + 0
)
def _fail(_like: Tensor, kind: str, message: str) -> Tensor:
    raise getattr(builtins, kind)(message)


@operators.differentiable(
    "reject_loss",
    "Tensor input, Tensor target, Tensor? cost, Tensor? q, Tensor? weight, Tensor? reject_logit, "
    "str constants",
)
def _operator(
    input: Tensor,
    target: Tensor,
    cost: Tensor | None,
    q: Tensor | None,
    weight: Tensor | None,
    reject_logit: Tensor | None,
    constants: str,
) -> Tensor:
    given = json.loads(constants)
    given.update(
        {name: x for name, x in (("cost", cost), ("q", q), ("weight", weight)) if x is not None}
    )
    options = LossOptions(**{name: given[name] for name in LossOptions._fields})
    try:
        source = sources.from_logits(input, given["dim"])
        call = losses.check_loss(
            source, target, given["cost"], reject_logit, given["anchor"], options, given["inplace"]
        )
    except (TypeError, ValueError) as error:  # when it runs, or Dynamo would change its type
        like = input.new_zeros(target.shape if options.reduction == "none" else ())
        return _fail(like, type(error).__name__, str(error))
    if call.route.plan is FUSED:
        return logits.traced_loss(input, call.task, call.inplace)
    return losses.loss(call)


def reject_loss(input: Tensor, target: Tensor, **others: object) -> Tensor | None:
    """None for a call that Dynamo has to trace. `others` has a key for every name used above."""
    if is_transformed() or is_exporting() or not type(input) is type(target) is Tensor:
        return None
    tensors: dict[str, object] = dict.fromkeys(("cost", "q", "weight", "reject_logit"))
    for name, value in others.items():
        if name in tensors and type(value) is float and varies_when_compiled(value):
            tensors[name] = others[name] = scalar_tensor(value, input)
        elif name in tensors and type(value) is Tensor:
            tensors[name] = value
        elif type(value) not in _CONSTANTS or (name == "reject_logit" and value is not None):
            return None
    return _operator(input, target, *tensors.values(), encode(others), revision=REVISION)
