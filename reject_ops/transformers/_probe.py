"""A trial on a few tokens, which finds a model's output layer and shows that it can be served."""

import contextlib
import copy
import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ._deferred import DeferredLogits, Unsupported
from ._head import ModelHead
from ._model import run_deferred
from ._readers import Scoring

_TOKENS = 8
_ADAPTER_COPY = re.compile(r"\.(modules_to_save\.[^.]+|original_module)(?=\.|$)")


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """No dropout and no gradients. Each module then has its own mode back."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True


@contextlib.contextmanager
def _without_trace(model: Any) -> Iterator[None]:
    """Classifiers note their kind of problem in the configuration, and some models draw numbers."""
    config, device = copy.copy(vars(model.config)), model.device
    devices, kind = ([], "cuda") if device.type in ("cpu", "meta") else ([device], device.type)
    try:
        with evaluating(model), torch.random.fork_rng(devices, device_type=kind):
            yield
    finally:
        vars(model.config).update(config)


def _made_up_inputs(model: Any) -> dict[str, Tensor]:
    config, name = model.config, model.main_input_name
    if name == "pixel_values":
        config = getattr(config, "vision_config", config)
        size: Any = getattr(config, "image_size", None) or 224
        shape = (
            2,
            getattr(config, "num_channels", 3),
            *([size] * 2 if isinstance(size, int) else size),
        )
        pixels = torch.rand(shape, generator=torch.Generator().manual_seed(0))
        return {name: pixels.to(model.device, model.dtype)}
    if name != "input_ids":
        raise Unsupported(f"its input is {name}, so pass a small batch as sample_inputs")
    text, words = config.get_text_config(), model.get_input_embeddings().weight.shape[0]
    rows = 1 if getattr(text, "pad_token_id", None) is None else 2  # a batch may need padding
    ids = (torch.arange(rows * _TOKENS, device=model.device).view(rows, -1) + 5) % words
    if type(end := getattr(text, "eos_token_id", None)) is int and end < words:
        ids[ids == end] = (end + 1) % words
        ids[:, -1] = end  # which some classifiers pool at
    inputs = {name: ids, "attention_mask": torch.ones_like(ids)}
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
    accepted = inspect.signature(model.forward).parameters
    return {key: value for key, value in inputs.items() if key in accepted}


def trial_inputs(model: Any, sample: Mapping[str, Any] | None) -> dict[str, Any]:
    """Without labels, and so with a decoder's inputs, which a model would make from those."""
    if sample is None:
        return _made_up_inputs(model)
    inputs = {k: v.to(model.device) if isinstance(v, Tensor) else v for k, v in sample.items()}
    inputs.pop("labels", None)
    has_decoder = model.config.is_encoder_decoder and model.can_generate()
    if has_decoder and not inputs.keys() & {"decoder_input_ids", "decoder_inputs_embeds"}:
        rows = len(inputs[model.main_input_name])
        inputs["decoder_input_ids"] = torch.ones(rows, 2, dtype=torch.long, device=model.device)
        inputs.pop("decoder_attention_mask", None)
    return inputs


class Found(NamedTuple):
    path: str  # of the output layer
    device: torch.device
    logits: Tensor


def find_output_layer(model: Any, inputs: Mapping[str, Any]) -> Found:
    """The last linear layer to finish that is as wide as the logits."""
    finished: list[tuple[str, Tensor]] = []
    with contextlib.ExitStack() as stack:
        for path, module in model.named_modules():
            if hasattr(module, "in_features") and hasattr(module, "out_features"):
                note = lambda _, __, output, path=path: finished.append((path, output))  # noqa: E731
                stack.enter_context(module.register_forward_hook(note))
        with _without_trace(model):
            logits = getattr(model(**inputs, return_dict=True), "logits", None)
    if not isinstance(logits, Tensor):
        raise Unsupported("it returns no logits")
    if logits.shape[-1] < 2:
        raise Unsupported("it has one output, and rejection needs two classes or more")
    for path, output in reversed(finished):
        if isinstance(output, Tensor) and output.shape[-1] == logits.shape[-1]:
            return Found(_ADAPTER_COPY.sub("", path), output.device, logits)
    raise Unsupported("its logits are not the whole output of a linear layer")


class _Trial(Scoring):
    losses = 0

    def loss(
        self, head: ModelHead, logits: DeferredLogits, target: Tensor, reduction: str
    ) -> Tensor:
        self.losses += 1
        return super().loss(head, logits, target, reduction)

    def logits(self, head: ModelHead, logits: DeferredLogits) -> Tensor:
        return logits.transform(logits.layer(logits.hidden))


def check_served(model: Any, head: ModelHead, inputs: Mapping[str, Any], logits: Tensor) -> None:
    """Runs the loss, and compares what the head takes for the logits with the model's own."""
    labels = torch.zeros(logits.shape[:-1], dtype=torch.long, device=logits.device)
    trial, forward = _Trial(None, decides=False), type(model).forward
    with _without_trace(model):
        arguments = {**inputs, "labels": labels, "return_dict": True}
        ours = run_deferred(model, forward, head, trial, (), arguments).logits
    if trial.losses != 1:
        raise Unsupported(f"its loss takes {trial.losses} cross entropies of the logits, not one")
    rounding = max(torch.finfo(x.dtype).eps for x in (ours, logits, head.reject.weight))
    slack = 8 * rounding * float(logits.nan_to_num(0, 0, 0).abs().max())
    if ours.shape != logits.shape or not ours.to(logits).allclose(logits, 0, slack, equal_nan=True):
        raise Unsupported(f"its logits differ from those that {head.layer_path} gives")
