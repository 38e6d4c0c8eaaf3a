"""An output layer that can reject."""

from typing import Any

import torch
from torch import Tensor, nn

from ._core import arguments
from ._core.decision import Decision
from ._core.objective import CHOW, UNANCHORED, LossOptions
from ._core.rows import without_ignored
from ._core.tracing import is_distributed, whole
from ._fitting.scores import check_two_classes
from ._kernels.products import on_usual_rows
from ._ops import deciding, losses
from ._ops.class_layer import ClassLayer, like_layer
from ._ops.sources import Source
from .calibration import best_temperature, differentiable, fit_offset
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
        logit_scale: float | Tensor = 1.0,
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
        like = like_layer(linear)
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
        input, cost = whole(input), self.cost if cost is None else cost
        if target is not None:
            return self._loss(input, target, cost)
        decision = self._decide(input, cost)
        return decision.shifted(self.offset) if self.offset else decision

    def confidence(self, input: Tensor) -> tuple[Tensor, Tensor]:
        """The best class's probability at the fitted temperature, and that class."""
        self._check_can_fit()
        with torch.no_grad(), self._class_layer().source(whole(input)) as source:
            call = deciding.check_summary(self._heated(source), self.backend)
        summary = deciding.summarise(call)
        return summary.log_odds.sigmoid(), summary.label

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
        self._check_can_fit()
        cost, target = self.cost if cost is None else cost, differentiable(target)
        target = arguments.class_indices(target, tuple(input.shape[:-1]), input.device)
        input = differentiable(without_ignored(input, target, self.ignore_index))
        never = differentiable(input.new_full(input.shape[:-1], -torch.inf))
        options = LossOptions(ignore_index=self.ignore_index, backend=self.backend)

        def cross_entropy(scale: Tensor) -> Tensor:
            layer = self._class_layer()._replace(logit_scale=self.logit_scale * scale)
            with layer.source(input) as source:
                call = losses.check_loss(source, target, 1.0, never, UNANCHORED, options)
            return losses.loss(call)

        previous = self.temperature
        learning = [p for p in self.parameters() if p.requires_grad]
        try:
            self.requires_grad_(False)  # spares each trial the weight's gradient
            if self.anchored:  # a linear head's decisions do not depend on it
                self.temperature = best_temperature(
                    cross_entropy,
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

    def _check_can_fit(self) -> None:
        check_two_classes(self.num_classes)
        if is_distributed(self.reject.weight):
            raise RuntimeError(
                "FSDP gathers the weights only around forward: register this method with "
                "torch.distributed.fsdp.register_fsdp_forward_method"
            )

    def _class_layer(self) -> ClassLayer:
        return ClassLayer(
            self.linear,
            self.in_features,
            self.num_classes,
            self.logit_scale,
            self.softcap,
            self.scratch_bytes,
        )

    def _reject_logit(self, input: Tensor, cost: float | Tensor, weight: float = 1) -> Tensor:
        like = next(self.reject.parameters(), input)  # a quantised class layer takes any dtype
        term = on_usual_rows(self.reject, input.to(like.dtype)).squeeze(-1)
        if not self.anchored:
            return term
        # This term's optimum is near 0. Scaled down, it is not thrown far by Adam's steps.
        anchor = arguments.log_mass(cost, tuple(term.shape), term)
        return term.to(anchor.dtype) * (weight * self.in_features**-0.5) + anchor

    def _loss(self, input: Tensor, target: Tensor, cost: float | Tensor) -> Tensor:
        layer = self._class_layer()
        with layer.checks(input):
            arguments.check_tensor("target", target)
            if not target.is_floating_point():
                target = arguments.class_indices(target, tuple(input.shape[:-1]), input.device)
                input = without_ignored(input, target, self.ignore_index)
                if isinstance(cost, Tensor) and cost.dim():
                    cost = arguments.row_fractions("cost", cost, tuple(target.shape), input)
                    cost = torch.where(target == self.ignore_index, 0, cost)
        with layer.source(input) as source:
            # GCE and MAE would trade the term against overconfidence, so they leave it at 0.
            reject = self._reject_logit(input, cost, weight=self.phi not in ("gce", "mae"))
            anchor = CHOW if self.anchored else UNANCHORED
            call = losses.check_loss(source, target, cost, reject, anchor, self.options())
        return losses.loss(call)

    def _heated(self, source: Source) -> Source:
        temperature: float | Tensor = self.temperature
        if torch.compiler.is_dynamo_compiling() and temperature != 1:  # or each fit recompiles
            temperature = arguments.scalar_tensor(temperature, source.like)
        return source.heated(temperature)

    def _decide(self, input: Tensor, cost: float | Tensor) -> Decision:
        with torch.no_grad(), self._class_layer().source(input) as source:
            reject = self._reject_logit(input, cost)
            call = deciding.check_prediction(
                self._heated(source), reject, self.anchored, self.backend
            )
        return deciding.decide(call)
