"""Loads a model or an adapter together with its head."""

import json
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers
from safetensors import safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file
from transformers.utils.peft_utils import ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME

from ._adapters import HEAD
from ._attaching import add_rejection
from ._head import stored_options
from ._model import head_of, rejecting_class

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")


class _Folder:
    """On disk or on the Hub."""

    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        self.name = name
        self.options = {key: options[key] for key in _HUB_OPTIONS if key in options}
        self.variant = options.get("variant")

    def file(self, name: str) -> str | None:
        return cached_file(
            self.name, name, _raise_exceptions_for_missing_entries=False, **self.options
        )

    def _weights(self, name: str) -> str | None:
        stem, _, suffix = name.rpartition(".")
        return self.file(f"{stem}.{self.variant}.{suffix}" if self.variant else name)

    def head_state(self, is_adapter: bool) -> dict[str, Tensor]:
        """Empty if no head was saved."""
        files = [self._weights(ADAPTER_SAFE_WEIGHTS_NAME if is_adapter else SAFE_WEIGHTS_NAME)]
        if not files[0] and (index := self._weights(SAFE_WEIGHTS_INDEX_NAME)):
            shards = json.loads(Path(index).read_text("utf-8"))["weight_map"]
            files = [self.file(name) for name in {v for k, v in shards.items() if HEAD in k}]
        state = {}
        for file in filter(None, files):
            with safe_open(file, "pt") as tensors:
                for key in tensors.keys():  # noqa: SIM118, since it is no dict
                    if name := key.partition(f"{HEAD}.")[2]:
                        state[name] = tensors.get_tensor(key)
        return state


def _load_model(folder: _Folder, model_class: Any, options: dict[str, Any]) -> Any:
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


def _load_adapter(folder: _Folder, model_class: Any, options: dict[str, Any]) -> tuple[Any, Any]:
    """The adapter's configuration, and the model that it adapts."""
    import peft

    config = peft.PeftConfig.from_pretrained(folder.name, **folder.options)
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
    model_class = model_class or auto_classes.get(config.task_type)  # type: ignore[arg-type]
    options = {k: v for k, v in options.items() if k not in ("revision", "subfolder")}
    options["revision"] = config.revision or "main"
    base = _Folder(config.base_model_name_or_path, options)
    return config, _load_model(base, model_class or getattr(transformers, named, None), options)


def from_pretrained(
    folder: str | os.PathLike[str],
    *,
    cost: float | Tensor | None = None,
    head_options: Mapping[str, Any] | None = None,
    model_class: type | None = None,
    sample_inputs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """Loads what `save_pretrained` wrote, a model or a peft adapter, with its head and calibration.

    Args:
        cost, head_options: Replace the saved ones. With a `cost`, a model that was saved without
            a head gets a new one.
        model_class: Loads the model, in place of the class that the folder names.
        sample_inputs: As in `add_rejection`.
        options: For Transformers' `from_pretrained`, such as `dtype` or `device_map`.
    """
    source = _Folder(os.fspath(folder), options)
    is_adapter = source.file(ADAPTER_CONFIG_NAME) is not None
    state = source.head_state(is_adapter)
    given = {**(head_options or {}), **({} if cost is None else {"cost": cost})}
    settings = (stored_options(state) if state else {}) | given
    if "cost" not in settings:
        raise ValueError(f"{folder} holds no reject head; pass cost to give the model a new one")
    if settings.get("phi", "ce") is None:
        raise ValueError("the head's phi was a function; pass it as head_options={'phi': ...}")
    if state and "dtype" not in options:
        settings.setdefault("dtype", state["reject.weight"].dtype)

    if not is_adapter:
        model = _load_model(source, model_class, options)
    else:
        from peft import PeftModel

        config, model = _load_adapter(source, model_class, options)
        config.modules_to_save = [name for name in config.modules_to_save or () if name != HEAD]
        model = PeftModel.from_pretrained(model, source.name, config=config, **source.options)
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
