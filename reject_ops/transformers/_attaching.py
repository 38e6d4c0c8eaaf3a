"""Gives a model its head, or refuses and leaves it as it was."""

import inspect
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .._core.tracing import is_distributed
from .._ops.class_layer import like_layer
from . import _probe as probe
from ._adapters import HEAD, save_head_with_all
from ._deferred import Unsupported
from ._head import ModelHead, check_options
from ._model import rejecting_class
from ._vocabulary import spare_vocabulary

_M = TypeVar("_M", bound=nn.Module)


def _check_model(model: Any) -> None:
    if hasattr(model, HEAD):
        raise Unsupported("it has a reject head already; head_of(model) returns it")
    if "labels" not in inspect.signature(type(model).forward).parameters:
        raise Unsupported("it takes no labels, so load it with a class that has an output layer")
    problem = getattr(model.config, "problem_type", None)
    if problem not in (None, "single_label_classification"):
        raise Unsupported(f"its problem_type is {problem!r}, and rejection needs one right class")
    if any(is_distributed(p) for p in model.parameters()):
        raise Unsupported("it is sharded already; add rejection first")
    if "forward" in vars(model) and not _is_dispatched(model):
        raise Unsupported(
            "its forward has been replaced, as TRL and mixed precision in Trainer do. Add "
            "rejection first, or save the model and load it with from_pretrained(folder, cost=...)."
        )


def _is_dispatched(model: Any) -> bool:
    """Whether a `device_map` alone has wrapped its forward."""
    return getattr(vars(model).get("_old_forward"), "__func__", None) is type(model).forward


def _head_dtype(model: nn.Module, layer: nn.Module) -> torch.dtype:
    """That of what is being trained: peft keeps float32 adapters on a half-precision model."""
    trained = (p for p in model.parameters() if p.requires_grad)
    return next(trained, like_layer(layer)).dtype


def _tried_head(
    model: Any, cost: float | Tensor, inputs: Mapping[str, Any] | None, options: dict[str, Any]
) -> ModelHead:
    _check_model(model)
    try:
        inputs = probe.trial_inputs(model, inputs)
        found = probe.find_output_layer(model, inputs)
    except Unsupported:
        raise
    except Exception as error:
        raise Unsupported(
            f"a trial call failed with {error!r}. If it needs other inputs, pass a small batch as "
            "sample_inputs."
        ) from error
    layer = model.get_submodule(found.path)
    options = {"device": found.device, "dtype": _head_dtype(model, layer), **options}
    with torch.random.fork_rng([]):
        head = ModelHead(found.path, layer.in_features, layer.out_features, cost, **options)
    try:
        probe.check_served(model, head, inputs, found.logits)
    except Unsupported:
        raise
    except Exception as error:
        raise Unsupported(f"a trial of its loss failed with {error!r}") from error
    return head


def add_rejection(
    model: _M,
    cost: float | Tensor,
    *,
    sample_inputs: Mapping[str, Any] | None = None,
    **head_options: Any,
) -> _M:
    """Makes a Transformers model, or a peft model around one, able to abstain. Returns it.

    With labels the model then returns the rejection loss, and never makes its logits. Without
    labels it behaves as before. A model that cannot be served exactly gets a `ValueError`.

    Args:
        cost: The cost of rejecting, where a wrong answer costs 1.
        sample_inputs: A small batch for the trial call, if made-up tokens or pixels will not do.
        head_options: As in `RejectHead`, such as `phi` or `gradient_samples`.
    """
    inner: Any = model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]
    if not isinstance(inner, PreTrainedModel):
        raise TypeError(
            f"model must be a Transformers or peft model, got {type(model).__name__}. Add "
            "rejection before wrapping it in DDP or torch.compile."
        )
    check_options(head_options)
    try:
        head = _tried_head(inner, cost, sample_inputs, head_options)
    except Unsupported as error:
        raise ValueError(f"cannot add rejection to {type(inner).__name__}: {error}") from error
    was_dispatched = _is_dispatched(inner)
    inner.__class__ = rejecting_class(type(inner))  # type: ignore[arg-type]
    if was_dispatched:
        vars(inner)["_old_forward"] = type(inner).forward.__get__(inner)
    inner.add_module(HEAD, head.train(inner.training))
    save_head_with_all(model, inner)
    spare_vocabulary(model)
    return model
