"""What peft needs: the head is one of each adapter's `modules_to_save`."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from .._core.torch_internals import has_hooks

HEAD = "reject_head"  # the model's attribute, and so the prefix of the saved tensors


def is_wrapper(module: nn.Module) -> bool:
    """Whether it holds a copy of a module for each adapter. This does not import peft."""
    return type(module).__name__ == "ModulesToSaveWrapper"


def active(module: Any) -> nn.Module:
    """The copy that a call would reach. peft routes a batch of mixed adapters through a hook."""
    if not is_wrapper(module) or has_hooks(module):
        return module
    names = [] if module.disable_adapters else module.active_adapters
    if names and names[0] in module.modules_to_save:
        return module.modules_to_save[names[0]]
    return module.original_module


def save_head_with(model: nn.Module, configs: Mapping[str, Any], current: str) -> None:
    """Gives each of these adapters that lacks one a copy of the head, to train and to save."""
    from peft.utils import ModulesToSaveWrapper

    for name, config in configs.items():
        wrapper = getattr(model, HEAD)
        if is_wrapper(wrapper) and name in wrapper.modules_to_save:
            continue
        if is_wrapper(wrapper):
            wrapper.update(name)
        else:
            setattr(model, HEAD, wrapper := ModulesToSaveWrapper(wrapper, name))
        wrapper.modules_to_save[name].requires_grad_(False)
        if name == current:
            wrapper.set_adapter(name, inference_mode=config.inference_mode)
        config.modules_to_save = [*(getattr(config, "modules_to_save", None) or []), HEAD]


def save_head_with_all(outer: Any, model: nn.Module) -> None:
    """`outer` is what the user holds: the model itself, or peft's wrapper of it."""
    if configs := getattr(outer, "peft_config", None):
        names = outer.active_adapters  # a method in Transformers, and a property in peft
        if callable(names):
            names = names() if getattr(outer, "_hf_peft_config_loaded", False) else list(configs)
        save_head_with(model, configs, names[0])
