"""The class that a model is given: its own, with a `forward` that wraps the stock one."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils.generic import ModelOutput

from . import _guards as guards
from ._adapters import HEAD, active, is_wrapper, save_head_with
from ._callers import caller_in
from ._deferred import DeferredLogits, DeferringLayer, Unsupported
from ._head import ModelHead
from ._readers import READER, Reader, Scoring
from ._twins import with_child
from ._vocabulary import plan_saving, spare_vocabulary


def run_deferred(
    model: Any,
    forward: Callable[..., Any],
    head: ModelHead,
    reader: Reader,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """The stock `forward`, with its logits left to `reader`."""
    reader.was_called = True
    on_loss = functools.partial(reader.loss, head)
    deferring = with_child(model, head.layer_path, lambda layer: DeferringLayer(layer, on_loss))
    before = None if torch.compiler.is_compiling() else dict(vars(deferring))
    output = forward(deferring, *args, **{**kwargs, "return_dict": True})
    if before is not None:  # some note things on themselves, such as that their hooks are in place
        changed = {k: v for k, v in vars(deferring).items() if before.get(k, before) is not v}
        vars(model).update(changed)
    if not isinstance(output, ModelOutput) or not isinstance(output.get("logits"), DeferredLogits):
        raise Unsupported(f"the model's logits are not the output of {head.layer_path}")
    output = type(output)(**{**output, "logits": reader.logits(head, output["logits"])})
    as_dict = kwargs.get("return_dict")
    return (
        output if (model.config.return_dict if as_dict is None else as_dict) else output.to_tuple()
    )


class Rejecting:
    """Comes before the model's own class. Without a head, as during loading, it does nothing."""

    stock_class: type
    training: bool

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = super().__call__  # type: ignore[misc]
        is_patched = "forward" in self.__dict__ and hasattr(self, HEAD)
        if not is_patched or kwargs.get("labels") is None or READER in kwargs:
            return call(*args, **kwargs)
        reader = self._scoring(kwargs)
        output = call(*args, **kwargs, **{READER: reader})
        reader.check_called()
        return output

    def _scoring(self, kwargs: dict[str, Any]) -> Scoring:
        return Scoring(kwargs.get("num_items_in_batch"), decides=not self.training)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "peft_config" and hasattr(self, HEAD):  # peft's last step in adapting a model
            # An adapter that is loaded to be run may have been saved without a head.
            trained = {key: config for key, config in value.items() if not config.inference_mode}
            save_head_with(self, trained, next(reversed(value)))  # type: ignore[arg-type]
            spare_vocabulary(caller_in("peft.peft_model"))

    def train(self, mode: bool = True) -> Any:
        if mode and hasattr(self, HEAD):  # `Trainer` calls this before each step
            guards.check_trainer(caller_in("transformers.trainer"))
        return super().train(mode)  # type: ignore[misc]

    def get_adapter_state_dict(
        self: Any, adapter_name: str | None = None, state_dict: dict[str, Tensor] | None = None
    ) -> Any:
        """What is saved after Transformers' own `add_adapter`."""
        if not self._hf_peft_config_loaded:
            return super().get_adapter_state_dict(adapter_name, state_dict)  # type: ignore[misc]
        from peft import get_peft_model_state_dict

        name = adapter_name or self.active_adapters()[0]
        layers, forgotten = plan_saving(self, state_dict or self.state_dict())
        saved = get_peft_model_state_dict(self, state_dict, name, save_embedding_layers=layers)
        return saved | forgotten

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> Any:
        embeddings = super().resize_token_embeddings(*args, **kwargs)  # type: ignore[misc]
        for head in self.modules():  # type: ignore[attr-defined]
            if isinstance(head, ModelHead):
                head.follow(self.get_submodule(head.layer_path).out_features)  # type: ignore[attr-defined]
        return embeddings

    def __reduce__(self) -> tuple[Any, ...]:
        """pickle would look the class up by its name, and find the stock one."""
        return _blank, (self.stock_class,), self.__getstate__()


def _blank(stock_class: type) -> Any:
    return object.__new__(rejecting_class(stock_class))


@functools.cache
def rejecting_class(stock_class: Any) -> Any:
    """It keeps the stock name and signature, which Transformers inspects and saves."""
    if issubclass(stock_class, Rejecting):
        return stock_class
    stock_forward, signature = stock_class.forward, inspect.signature(stock_class.forward)
    positional = [p.name for p in signature.parameters.values() if p.kind < p.VAR_POSITIONAL][1:]

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        reader = kwargs.pop(READER, None)
        if not hasattr(self, HEAD):
            return stock_forward(self, *args, **kwargs)
        labels = {**dict(zip(positional, args, strict=False)), **kwargs}.get("labels")
        if labels is None and reader is None:
            output = stock_forward(self, *args, **kwargs)
            return guards.watched(output) if self.training else output
        guards.check_labels(labels)
        if reader is None:
            reader = self._scoring(kwargs)
        return run_deferred(self, stock_forward, _active_head(self), reader, args, kwargs)

    # Not `functools.wraps`: accelerate would follow `__wrapped__` when it takes autocast off.
    forward.__signature__ = signature  # type: ignore[attr-defined]
    forward.__doc__ = stock_forward.__doc__
    ignored = [*(stock_class._keys_to_ignore_on_load_unexpected or ()), re.escape(HEAD)]
    members = {
        "__module__": stock_class.__module__,
        "__qualname__": stock_class.__qualname__,
        "_keys_to_ignore_on_load_unexpected": ignored,
        "stock_class": stock_class,
        "forward": forward,
    }
    return type(stock_class.__name__, (Rejecting, stock_class), members)


def _active_head(model: nn.Module) -> ModelHead:
    head = active(getattr(model, HEAD))
    if is_wrapper(head):
        raise Unsupported("each adapter has a head of its own, so a batch cannot mix adapters")
    return head  # type: ignore[return-value]


def rejecting_model(model: nn.Module) -> Any:
    """The model itself, inside any wrappers of peft, DDP or `torch.compile`."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, Rejecting) and hasattr(module, HEAD):
            return module
    raise TypeError(
        f"this {type(model).__name__} has no reject head: load a saved one with "
        "reject_ops.transformers.from_pretrained, or call add_rejection for a new one"
    )


def head_of(model: nn.Module) -> ModelHead:
    """The model's `RejectHead`, or its active adapter's, to read or set `cost` and the like."""
    return _active_head(rejecting_model(model))
