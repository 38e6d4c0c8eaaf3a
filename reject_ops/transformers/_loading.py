"""Loads a model or an adapter together with its head."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

import transformers
from torch import Tensor
from transformers.utils.peft_utils import ADAPTER_CONFIG_NAME

from ._adapters import HEAD
from ._attaching import add_rejection
from ._folder import Folder
from ._head import OPTIONS, check_options, stored_options
from ._model import head_of, rejecting_class
from ._vocabulary import resize_for


def _is_the_heads(key: str) -> bool:
    return f"{HEAD}." in key


def _without_head(_: Any, state: dict[str, Tensor], *__: Any) -> None:
    for key in list(filter(_is_the_heads, state)):
        del state[key]


def _load_model(folder: Folder, model_class: Any, options: dict[str, Any]) -> Any:
    if model_class is None:
        config, _ = transformers.PreTrainedConfig.get_config_dict(folder.name, **folder.options)
        names = config.get("architectures") or [""]
        if "auto_map" in config or not (model_class := getattr(transformers, names[0], None)):
            raise ValueError(
                f"{folder.name} names no class of Transformers' own, so pass model_class, such "
                "as AutoModelForCausalLM"
            )
    if issubclass(model_class, transformers.PreTrainedModel):
        model_class = rejecting_class(model_class)  # which expects the head's tensors
    return model_class.from_pretrained(folder.name, **options)


def _load_adapter(
    folder: Folder, model_class: Any, is_trainable: bool, options: dict[str, Any]
) -> Any:
    """With its base model, and without its head."""
    import peft

    config: Any = peft.PeftConfig.from_pretrained(folder.name, **folder.options)
    if not config.base_model_name_or_path:
        raise ValueError(
            "the adapter does not name its base model. Make that model, call add_rejection on it, "
            "and then PeftModel.from_pretrained."
        )
    auto_classes = {
        "CAUSAL_LM": transformers.AutoModelForCausalLM,
        "SEQ_2_SEQ_LM": transformers.AutoModelForSeq2SeqLM,
        "SEQ_CLS": transformers.AutoModelForSequenceClassification,
        "TOKEN_CLS": transformers.AutoModelForTokenClassification,
    }
    named = (config.auto_mapping or {}).get("base_model_class", "")
    model_class = model_class or auto_classes.get(config.task_type)
    options = {k: v for k, v in options.items() if k not in ("revision", "subfolder")}
    options["revision"] = config.revision or "main"
    base = Folder(config.base_model_name_or_path, options)
    model = _load_model(base, model_class or getattr(transformers, named, None), options)
    resize_for(model, folder)
    config.modules_to_save = [name for name in config.modules_to_save or () if name != HEAD]
    with model.register_load_state_dict_pre_hook(_without_head):
        return peft.PeftModel.from_pretrained(
            model, folder.name, is_trainable=is_trainable, config=config, **folder.options
        )


def from_pretrained(
    folder: str | os.PathLike[str],
    *,
    cost: float | Tensor | None = None,
    head_options: Mapping[str, Any] | None = None,
    is_trainable: bool = False,
    model_class: type | None = None,
    sample_inputs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """Loads what `save_pretrained` wrote, a model or a peft adapter, with its head and calibration.

    Args:
        cost, head_options: Replace the saved ones. With a `cost`, a model that was saved without
            a head gets a new one.
        is_trainable: As in peft: an adapter and its head are otherwise frozen.
        model_class: Loads the model, in place of the class that the folder names.
        sample_inputs: As in `add_rejection`.
        options: For Transformers' `from_pretrained`, such as `dtype` or `device_map`.
    """
    if misplaced := sorted(options.keys() & OPTIONS - {"dtype"}):
        raise TypeError(
            f"{misplaced[0]} is an option of the head: pass head_options={{{misplaced[0]!r}: ...}}"
        )
    check_options(head_options or {})
    source = Folder(os.fspath(folder), options)
    is_adapter = source.file(ADAPTER_CONFIG_NAME) is not None
    saved = source.tensors(_is_the_heads, is_adapter)
    state = {key.partition(f"{HEAD}.")[2]: value for key, value in saved.items()}
    given = {**(head_options or {}), **({} if cost is None else {"cost": cost})}
    settings = (stored_options(state) if state else {}) | given
    if "cost" not in settings:
        raise ValueError(f"{folder} holds no reject head; pass cost to give the model a new one")
    if settings.get("phi", "ce") is None:
        raise ValueError("the head's phi was a function; pass it as head_options={'phi': ...}")
    if state and "dtype" not in options:
        settings.setdefault("dtype", state["reject.weight"].dtype)

    if is_adapter:
        model = _load_adapter(source, model_class, is_trainable, options)
    else:
        model = _load_model(source, model_class, options)
    head = head_of(add_rejection(model, sample_inputs=sample_inputs, **settings))
    if state:
        replaced = {"class_weight" if name == "weight" else name for name in given}
        kept = {name: value for name, value in state.items() if name not in replaced}
        head.load_state_dict({k: v for k, v in head.state_dict().items() if k in replaced} | kept)
        if "cost" in given and head.has_goal:
            warnings.warn(
                "the saved head was calibrated to a goal, so cost changes its loss and not its "
                "decisions. Pass cost to decide or generate, or calibrate again.",
                stacklevel=2,
            )
    return model
