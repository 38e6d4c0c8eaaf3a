"""An output layer that can reject."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from . import _arguments, _sharding, reference
from ._objective import Columns
from ._rows import without_ignored
from ._torch_internals import has_hooks
from .calibration import best_temperature, differentiable, fit_offset
from .decisions import Decision, log_mass, predict
from .functional import reject_loss
from .linear import linear_predict, linear_reject_loss
from .modules import LossSettings


class RejectHead(LossSettings):
    """A linear layer over K classes, and a reject logit beside it. It never holds the logits.

    Calling it with a target gives the loss, and without one a `Decision`.

    Args:
        in_features, num_classes, bias, device, dtype: As in `nn.Linear`.
        cost: The cost of rejecting. A call may replace it.
        anchored: Make the reject logit logsumexp(class logits) + log(1 - cost) + a linear term
            that starts at 0, so that the head starts as Chow's rule. Otherwise it is linear, as in
            Cao et al. The default is anchored, except for `phi="least_squares"`.
        linear: An existing class layer; see `from_linear`.
        logit_scale, softcap, scratch_bytes, options: As in `linear_reject_loss`.
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        cost: float | Tensor,
        *,
        bias: bool = True,
        anchored: bool | None = None,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        scratch_bytes: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        linear: nn.Module | None = None,
        **options: Any,
    ) -> None:
        super().__init__(cost, **options)
        raw_scores = self.phi == "least_squares"
        if anchored and raw_scores:
            raise ValueError("anchored does not apply to phi='least_squares', which has no softmax")
        self.anchored = not raw_scores if anchored is None else anchored
        self.in_features, self.num_classes = in_features, num_classes
        self.logit_scale, self.softcap, self.scratch_bytes = logit_scale, softcap, scratch_bytes
        self.temperature, self.offset = 1.0, 0.0  # of decisions; see `calibrate`
        if linear is None:
            linear = nn.Linear(in_features, num_classes, bias, device, dtype)
        self.linear: Any = linear
        self.reject = nn.Linear(in_features, 1, True, device, dtype)
        self.reset_parameters()

    @classmethod
    def from_linear(cls, linear: Any, cost: float | Tensor, **options: Any) -> "RejectHead":
        """Wraps a pretrained layer, which is not copied, resized or untied."""
        if not all(hasattr(linear, name) for name in ("in_features", "out_features", "parameters")):
            raise TypeError(
                f"linear must be an nn.Linear or act as one, got {type(linear).__name__}"
            )
        like = next(p for p in linear.parameters() if p.is_floating_point())
        options = {"device": like.device, "dtype": like.dtype, **options}
        return cls(linear.in_features, linear.out_features, cost, linear=linear, **options)

    def reset_parameters(self) -> None:
        """Zeroes the reject layer. The class layer is left alone."""
        nn.init.zeros_(self.reject.weight)
        nn.init.zeros_(self.reject.bias)

    def forward(
        self, input: Tensor, target: Tensor | None = None, cost: float | Tensor | None = None
    ) -> Tensor | Decision:
        """The loss of `input` (..., D) against `target` (...), or without one the decisions."""
        if target is None and cost is not None and not self.anchored:
            raise ValueError(
                "cost does not apply to a linear head's decisions, which have learnt it"
            )
        input, target, cost = _sharding.whole(input, target, self.cost if cost is None else cost)
        _arguments.check_floats("input", input)
        if input.shape[-1:] != (self.in_features,):
            raise ValueError(f"input is shaped {tuple(input.shape)}, not (..., {self.in_features})")
        if target is None:
            return self._decide(input, cost).shifted(self.offset)
        if (labels := _arguments.hidden_target(input, target)) is not None:
            input = without_ignored(input, labels, self.ignore_index)
            if isinstance(cost, Tensor) and cost.dim():
                cost = _arguments.row_fractions("cost", cost, tuple(labels.shape), input)
                cost = torch.where(labels == self.ignore_index, 0, cost)
        reject = self._reject_term(input, cost)
        return self._loss(input, target, cost, reject, self.anchored, 1.0, **self.options())

    def confidence(self, input: Tensor) -> tuple[Tensor, Tensor]:
        """The best class's probability at the fitted temperature, and that class."""
        self._check_unsharded()
        zero = input.new_zeros(input.shape[:-1])
        label, _, surprise = self._predict(input, zero, anchored=True)
        return (-surprise).exp(), label

    def calibrate(
        self,
        input: Tensor,
        target: Tensor,
        cost: float | Tensor | None = None,
        *,
        coverage: float | None = None,
        accepted_error: float | None = None,
    ) -> None:
        """Fits the decisions' temperature and margin offset on validation data.

        The offset minimises the risk, or meets `coverage` or `accepted_error` as in `fit_offset`.
        Both are kept in the `state_dict`; the loss uses neither.
        """
        self._check_unsharded()
        cost, target = self.cost if cost is None else cost, differentiable(target)
        target = _arguments.class_indices(target, tuple(input.shape[:-1]), input.device)
        input = differentiable(without_ignored(input, target, self.ignore_index))
        never = differentiable(input.new_full(input.shape[:-1], -torch.inf))
        options = {"ignore_index": self.ignore_index, "backend": self.backend}
        previous = self.temperature
        learning = [p for p in self.parameters() if p.requires_grad]
        try:
            self.requires_grad_(False)  # spares each trial the weight's gradient
            if self.anchored:  # a linear head's decisions do not depend on it
                self.temperature = best_temperature(
                    lambda scale: self._loss(input, target, 1.0, never, False, scale, **options),
                    input.device,
                    loss_scale=target.numel(),
                )
            goal = cost if coverage is None and accepted_error is None else None
            self.offset = fit_offset(
                self._decide(input, cost),
                target,
                goal,
                coverage=coverage,
                accepted_error=accepted_error,
                ignore_index=self.ignore_index,
            )
        except BaseException:
            self.temperature = previous
            raise
        finally:
            for parameter in learning:
                parameter.requires_grad_()

    def get_extra_state(self) -> Tensor:
        # Not buffers, which `.bfloat16()` would round. A tensor, which safetensors can store.
        return torch.tensor([self.temperature, self.offset], dtype=torch.float64, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        self.temperature, self.offset = state.tolist()

    def _check_unsharded(self) -> None:
        if _sharding.is_distributed(self.reject.weight):
            raise RuntimeError(
                "FSDP gathers the weights only around forward: register this method with "
                "torch.distributed.fsdp.register_fsdp_forward_method"
            )

    def _reject_term(self, input: Tensor, cost: float | Tensor) -> Tensor:
        term = self.reject(input).squeeze(-1)
        if not self.anchored:
            return term
        # Under CE this term's optimum is 0. Scaled down, it is not thrown far by Adam's steps.
        anchor = log_mass(cost, tuple(term.shape), term)
        if self.label_smoothing:  # which gives the reject entry this much even at a cost of 1
            anchor = anchor.clamp(min=math.log(self.label_smoothing / (self.num_classes + 1)))
        return term.to(anchor.dtype) * self.in_features**-0.5 + anchor

    def _layer_options(self, scale: float | Tensor) -> dict[str, Any]:
        return {
            "linear_bias": self.linear.bias,
            "logit_scale": self.logit_scale * scale,
            "softcap": self.softcap,
            "scratch_bytes": self.scratch_bytes,
        }

    def _is_bare(self) -> bool:
        """False for a layer with an adapter or hooks, which must be called to take part."""
        linear = self.linear
        return (
            type(linear).forward is nn.Linear.forward
            and "forward" not in linear.__dict__
            and not has_hooks(linear)
        )

    def _logits(self, input: Tensor, scale: float | Tensor) -> Tensor:
        logits = self.linear(input)
        if logits.shape[-1] != self.num_classes:
            raise ValueError(
                f"the wrapped layer returned {logits.shape[-1]} of its {self.num_classes} logits; "
                "a tensor-parallel one must return a DTensor (use_local_output=False)"
            )
        if isinstance(scale, Tensor):
            logits, scale = _arguments.scaled(logits, scale), 1.0
        if self.softcap or self.logit_scale * scale != 1:
            columns = Columns(-1, 0, "none", 0, 0, self.logit_scale * scale, self.softcap or 0.0)
            logits = reference.transformed(logits, columns)
        return logits

    def _loss(
        self,
        input: Tensor,
        target: Tensor,
        cost: float | Tensor,
        reject: Tensor,
        anchored: bool,
        scale: float | Tensor,
        **options: Any,
    ) -> Tensor:
        options.update(reject_logit=reject, anchored=anchored)
        if not self._is_bare():
            return reject_loss(self._logits(input, scale), target, cost, dim=-1, **options)
        options.update(self._layer_options(scale))
        return linear_reject_loss(input, self.linear.weight, target, cost, **options)

    @torch.no_grad()
    def _decide(self, input: Tensor, cost: float | Tensor) -> Decision:
        return self._predict(input, self._reject_term(input, cost), self.anchored)

    @torch.no_grad()
    def _predict(self, input: Tensor, reject: Tensor, anchored: bool) -> Decision:
        temperature: float | Tensor = self.temperature
        if torch.compiler.is_dynamo_compiling() and temperature != 1:  # or each fit recompiles
            temperature = _arguments.scalar_tensor(temperature, input)
        scale = 1 / temperature
        if not self._is_bare():
            return predict(
                self._logits(input, scale), reject_logit=reject, anchored=anchored, dim=-1
            )
        options = self._layer_options(scale)
        options.update(reject_logit=reject, anchored=anchored, backend=self.backend)
        return linear_predict(input, self.linear.weight, **options)
