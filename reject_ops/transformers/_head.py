"""The head as a model stores it: the reject layer, the fit and the settings, but no class layer."""

import difflib
import inspect
import json
import warnings
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..head import RejectHead
from ..modules import LossSettings

SETTINGS = "settings"
_SETTINGS_BYTES = 1024  # fixed, since loaders want the stored shape
_STORED = ("cost", "phi", "q", "label_smoothing", "anchored", "gradient_samples", "scratch_bytes")
_BUFFERS = {"cost": "cost", "q": "q", "weight": "class_weight"}  # by option, if it is a tensor
_THE_MODELS = ("logit_scale", "softcap", "reduction", "ignore_index", "linear", "bias")
OPTIONS = {
    name
    for maker in (RejectHead, LossSettings)
    for name, parameter in inspect.signature(maker).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY and name not in _THE_MODELS
}


def check_options(options: Mapping[str, Any]) -> None:
    for name in options:
        if name in _THE_MODELS:
            raise TypeError(f"{name} is the model's own, so it cannot be given to the head")
        if name not in OPTIONS | {"cost"}:
            close = difflib.get_close_matches(name, OPTIONS, 1)
            hint = f"did you mean {close[0]!r}?" if close else f"it has {sorted(OPTIONS)}"
            raise TypeError(f"the head has no option {name!r}; {hint}")


class _RejectLayer(nn.Module):
    """Not an `nn.Linear`, which Transformers would fill at random and LoRA would adapt."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)


class _NoLayer(nn.Module):
    def forward(self, _: Tensor) -> Tensor:
        raise RuntimeError(
            "this head takes its class layer from the model at each call. Call the model, or "
            "decide, calibrate or generate from reject_ops.transformers."
        )


class ModelHead(RejectHead):
    settings: Tensor

    def __init__(
        self,
        layer_path: str,
        in_features: int,
        num_classes: int,
        cost: float | Tensor,
        **options: Any,
    ) -> None:
        super().__init__(in_features, num_classes, cost, linear=_NoLayer(), **options)
        self.layer_path, device = layer_path, self.reject.weight.device
        self.reject = _RejectLayer(self.reject)  # type: ignore[assignment]
        self.register_buffer(SETTINGS, torch.zeros(_SETTINGS_BYTES, dtype=torch.uint8))
        self.to(device)
        self.register_state_dict_pre_hook(_record_settings)

    def follow(self, num_classes: int) -> None:
        """For an output layer that was resized."""
        if num_classes == self.num_classes:
            return
        if self._header().is_fitted:
            warnings.warn("the output layer was resized, so calibrate again", stacklevel=2)
        self.num_classes = num_classes
        self._hold(self._layout._replace(columns=num_classes), self.settings.device)


def _record_settings(head: ModelHead, *_: Any) -> None:
    """They travel as a tensor because an adapter is saved without the model's configuration."""
    values = {name: getattr(head, name, None) for name in _STORED}
    values = {k: v for k, v in values.items() if v is not None and not isinstance(v, Tensor)}
    text = json.dumps(values | ({} if isinstance(head.phi, str) else {"phi": None}), default=int)
    with torch.inference_mode(head.settings.is_inference()):
        head.settings.copy_(torch.tensor(list(text.ljust(_SETTINGS_BYTES).encode())))


def stored_options(state: Mapping[str, Tensor]) -> dict[str, Any]:
    """What a head with this `state_dict` was made with. `phi` is None if it was a function."""
    options = json.loads(bytes(state[SETTINGS].tolist()))
    return options | {option: state[name] for option, name in _BUFFERS.items() if name in state}
