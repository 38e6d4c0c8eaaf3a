"""Joins the head to the layer that a model's logits would come from, for one computation."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from .._core.torch_internals import has_hooks
from ..head import RejectHead
from ._deferred import DeferredLogits, Unsupported
from ._head import ModelHead
from ._twins import is_fsdp, twin

_T = TypeVar("_T")


# These two are made while the compiler traces, which gives up on a module after `__setattr__`.


class _Weights(nn.Linear):
    """A layer of existing tensors, without their owner's hooks."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super(nn.Linear, self).__init__()
        self.__dict__.update(weight=weight, bias=bias)


class _CalledOnce(nn.Module):
    """A function of the whole batch. The head never splits a call of an instance's `forward`."""

    def __init__(self, function: Callable[[Tensor], Tensor], bias: Tensor | None) -> None:
        def forward(input: Tensor) -> Tensor:
            output = function(input)
            return output if bias is None else output + bias.to(output.dtype)

        super().__init__()
        self.__dict__.update(forward=forward)


class _Result(NamedTuple):
    """FSDP finds the tensors in it. A hook that takes it for logits fails or replaces it."""

    value: Any


def _weights(layer: Any, bias: Tensor | None) -> _Weights:
    if bias is None:
        return _Weights(layer.weight, layer.bias)
    bias = bias.to(layer.weight)
    return _Weights(layer.weight, bias if layer.bias is None else layer.bias + bias)


def _while_gathered(layer: nn.Module, hidden: Tensor, compute: Callable[[Tensor], _T]) -> _T:
    """FSDP holds a layer's weights only around its `forward`, so `compute` takes that place."""
    layer.forward = lambda input: _Result(compute(input))
    try:
        result = layer(hidden)
    finally:
        del layer.forward
    if not isinstance(result, _Result):
        raise Unsupported("a forward hook on a sharded output layer cannot take part in the loss")
    return result.value


def run_head(
    head: ModelHead,
    logits: DeferredLogits,
    compute: Callable[[RejectHead, Tensor], _T],
    output: Tensor | None = None,
) -> _T:
    """`compute(head, hidden)`, with a head whose class logits are `logits`.

    `output` is the layer's, where that has been computed already.
    """
    layer, (bias, scale, cap) = logits.layer, logits.transform
    head.follow(logits.classes)
    bound = twin(head)
    bound.logit_scale, bound.softcap = scale if cap is None else scale * cap, cap
    hidden = logits.hidden.to(head.settings.device)

    def using(linear: nn.Module, input: Tensor) -> _T:
        bound.add_module("linear", linear)
        return compute(bound, input)

    if output is not None:
        return using(_CalledOnce(lambda _: output, bias), hidden)
    if type(layer).forward is nn.Linear.forward and "forward" not in layer.__dict__:
        if is_fsdp(layer):
            return _while_gathered(layer, hidden, lambda x: using(_weights(layer, bias), x))
        if not has_hooks(layer):
            return using(layer if bias is None else _weights(layer, bias), hidden)
    if bias is None and not any(is_fsdp(part) for part in layer.modules()):
        return using(layer, hidden)
    return using(_CalledOnce(layer, bias), hidden)
