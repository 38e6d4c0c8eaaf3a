"""Saves a vocabulary matrix with an adapter only if the base model's checkpoint has another.

Once the embedding or the output layer is adapted, peft saves that layer's whole matrix, in case it
was changed, and never the other's, even if it was resized.
"""

import functools
import inspect
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers.utils.peft_utils import ADAPTER_SAFE_WEIGHTS_NAME

from .._core.tracing import is_distributed, whole
from ._folder import Folder

_BASE_LAYER = ".base_layer"  # where peft keeps the layer that it adapts


def _layers(model: Any) -> dict[str, nn.Module]:
    """The embedding and the output layer, by path."""
    if model.get_output_embeddings() is None and model.main_input_name != "input_ids":
        return {}
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    return {path: module for path, module in model.named_modules() if module in layers}


def _short(key: str) -> str:
    """The layer's and the tensor's name. Checkpoints differ in what comes before these."""
    return ".".join(key.replace(_BASE_LAYER, "").split(".")[-2:])


def _is_in_base(model: Any, key: str, value: Tensor | None) -> bool:
    """Whether loading the adapter's base model gives this parameter this value."""
    config = next(iter(model.peft_config.values()))
    parameters = dict(model.named_parameters(remove_duplicate=False))
    if parameters[key].requires_grad or value is None or is_distributed(value) or value.is_meta:
        return False
    tied = {_short(name) for name, other in parameters.items() if other is parameters[key]}
    name = config.base_model_name_or_path or model.name_or_path
    base = Folder(name, {"revision": config.revision, "local_files_only": True})
    try:
        stored = base.tensors(lambda each: _short(each) in tied, is_adapter=False).values()
    except OSError:  # it has no name, or is not at hand
        return False
    return bool(stored) and all(each.to(value.dtype).equal(value.cpu()) for each in stored)


class Saving(NamedTuple):
    save_embedding_layers: bool | Literal["auto"]  # for peft
    forgotten: dict[str, Tensor]  # what peft would lose


def plan_saving(model: Any, state: Mapping[str, Tensor], prefix: str = "") -> Saving:
    """`state` is what is being saved, where the model's keys start with `prefix`."""
    layers = _layers(model)
    adapted = {p + _BASE_LAYER: x.base_layer for p, x in layers.items() if hasattr(x, "base_layer")}
    if not adapted or len(layers) < 2:
        return Saving("auto", {})

    def changed(modules: Mapping[str, Any]) -> dict[nn.Parameter, str]:
        named = (each for path, x in modules.items() for each in x.named_parameters(path))
        return {p: key for key, p in named if not _is_in_base(model, key, state.get(prefix + key))}

    saved = changed(adapted)
    others = changed({p: x for p, x in layers.items() if isinstance(x, nn.Embedding | nn.Linear)})
    keys = [prefix + key for p, key in others.items() if p not in saved and prefix + key in state]
    return Saving(bool(saved), {key: whole(state[key]) for key in keys})


def resize_for(model: Any, adapter: Folder) -> None:
    """Gives a base model the vocabulary that the adapter was saved with."""
    layers: dict[str, Any] = {_short(f"{path}.weight"): x for path, x in _layers(model).items()}
    saved = adapter.tensors(lambda key: _short(key) in layers, is_adapter=True)
    words = {len(x) for key, x in saved.items() if x.shape != layers[_short(key)].weight.shape}
    if not words:
        return
    model.resize_token_embeddings(words.pop(), mean_resizing=False)
    if len(saved) < len({id(layer.weight) for layer in layers.values()}):
        warnings.warn(
            f"the vocabulary was resized, but peft saved only {next(iter(saved))}, so the other "
            "matrix has random new rows",
            stacklevel=4,
        )


def _add_to(file: Path, tensors: Mapping[str, Tensor]) -> None:
    every = {
        key: value.clone().contiguous() for key, value in {**load_file(file), **tensors}.items()
    }
    save_file(every, file, {"format": "pt"})


class _Sparing:
    """Comes before the class of peft's wrapper."""

    stock_class: type

    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> None:
        save = super().save_pretrained  # type: ignore[misc]
        (call := inspect.signature(save).bind(*args, **kwargs)).apply_defaults()
        given = call.arguments
        if given["save_embedding_layers"] != "auto" or not given["safe_serialization"]:
            return save(*args, **kwargs)
        state = kwargs.get("state_dict") or self.state_dict()
        plan = plan_saving(self.get_base_model(), state, "base_model.model.")
        given["save_embedding_layers"] = plan.save_embedding_layers
        save(*call.args, **call.kwargs)
        if plan.forgotten and given["is_main_process"]:
            for name in given["selected_adapters"] or self.peft_config:
                folder = Path(given["save_directory"], "" if name == "default" else name)
                _add_to(folder / ADAPTER_SAFE_WEIGHTS_NAME, plan.forgotten)

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (self.stock_class,), self.__getstate__()


def _blank(stock_class: type) -> Any:
    return object.__new__(_sparing_class(stock_class))


@functools.cache
def _sparing_class(stock_class: type) -> type:
    members = {"__module__": stock_class.__module__, "stock_class": stock_class}
    return type(stock_class.__name__, (_Sparing, stock_class), members)


def spare_vocabulary(outer: Any) -> None:
    """If `outer` is peft's wrapper, changes the default of its `save_pretrained`."""
    if hasattr(type(outer), "get_base_model") and not isinstance(outer, _Sparing):
        outer.__class__ = _sparing_class(outer.__class__)
