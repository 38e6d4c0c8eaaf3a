"""An output layer that can reject."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ._core import arguments, ranges
from ._core.decision import Decision, decide
from ._core.labels import Target
from ._core.objective import CHOW, UNANCHORED
from ._core.rows import without_ignored
from ._core.summary import Summary
from ._core.tracing import is_distributed, whole
from ._fitting import inputs, recipe, rule
from ._fitting.goal import Goal
from ._fitting.stored import HoldsFit, Layout
from ._kernels.products import on_usual_rows
from ._ops import deciding, losses
from ._ops.class_layer import ClassLayer, like_layer
from ._ops.deciding import DecisionCall, SummaryCall
from ._ops.sources import Source, check_samples
from .modules import LossSettings

_COST_IS_LEARNT = (
    "cost does not apply to a linear head's decisions, which have learnt it, until the head is "
    "calibrated"
)


class RejectHead(LossSettings, HoldsFit):
    """A linear layer over K classes, and a reject logit beside it. It never holds the logits.

    Calling it with a target gives the loss, and without one a `Decision`.

    Args:
        in_features, num_classes, bias, device, dtype: As in `nn.Linear`.
        cost: The cost of rejecting. A call may replace it.
        anchored: Make the reject logit logsumexp(class logits) + log(1 - cost) + a linear term
            that starts at 0, so that the head starts as Chow's rule. Otherwise it is linear, as in
            Cao et al. The default is anchored, except for `phi="least_squares"`.
        linear: An existing class layer; see `from_linear`.
        logit_scale, softcap, scratch_bytes, gradient_samples, options: As in `linear_reject_loss`.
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
        gradient_samples: int | None = None,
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
        self.gradient_samples = check_samples(gradient_samples) or None
        self._hold(Layout(num_classes, in_features), device)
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
        """Zeroes the reject layer and forgets any calibration. The class layer is left alone."""
        nn.init.zeros_(self.reject.weight)
        nn.init.zeros_(self.reject.bias)
        self._forget()

    def forward(
        self,
        input: Tensor,
        target: Target | None = None,
        cost: float | Tensor | None = None,
        *,
        return_decision: bool = False,
    ) -> Tensor | Decision | tuple[Tensor, Decision]:
        """The loss of `input` (..., D) against `target` (...), or without one the decisions.

        A `cost` given here replaces the head's for this call, and any goal it was calibrated to.
        With a target, `return_decision` gives `(loss, decision)` from one pass of the layer.
        """
        if target is not None:
            return self._loss(whole(input), target, cost, return_decision)
        with torch.no_grad():
            with self._class_layer().source(input := whole(input)) as source:
                call, finish = self._check_decision(source, input, cost)
            return finish(deciding.run(call))

    def confidence(self, input: Tensor) -> tuple[Tensor, Tensor]:
        """The best class's probability at the fitted temperature, and that class."""
        self._check_gathered()
        inputs.check_two_classes(self.num_classes)
        with torch.no_grad():
            summary = self._summary(whole(input), self._fit().header.temperature)
        return summary.log_odds.sigmoid(), summary.label

    def calibrate(
        self,
        input: Tensor,
        target: Tensor,
        cost: float | Tensor | None = None,
        *,
        coverage: float | None = None,
        accepted_error: float | None = None,
        confidence_level: float | None = 0.95,
        per_class: bool = False,
        groups: Tensor | None = None,
    ) -> None:
        """Fits the decisions on rows that the model was not trained on, as `Rejector` does.

        The hidden states serve as features. With no goal, decisions follow the head's `cost`.
        The fit is kept in the `state_dict`, and the loss does not use it.
        """
        self._check_gathered()
        layer, input = self._class_layer()._replace(gradient_samples=None), whole(input)
        with layer.checks(input):
            inputs.check_two_classes(self.num_classes)
            shape = tuple(input.shape[:-1])
            if (
                isinstance(cost, Tensor)
                and cost.dim()
                and (coverage, accepted_error) == (None,) * 2
            ):
                arguments.row_fractions("cost", cost, shape, input)
                cost = None  # the fit serves every cost; these belong to these rows alone
            goal = Goal.checked(cost, coverage, accepted_error, confidence_level, per_class)
            target = inputs.class_indices(target, shape, input.device)
            rows = inputs.Counted.of(target, groups, self.num_classes, self.ignore_index)
        hidden = input.detach().reshape(-1, self.in_features)

        def scores(index: Tensor, temperature: float) -> rule.Scores:
            summary = self._summary(chosen := hidden[index], temperature)
            return self._scores(summary, self._reject_logit(chosen, 0.0), temperature)

        model = recipe.Model(lambda index: layer.source(hidden[index]), scores, self.backend)
        with torch.no_grad():
            self._store(recipe.fit(model, rows, hidden, goal, self._layout))

    @property
    def has_goal(self) -> bool:
        """Whether `calibrate` was given a goal, which decisions then follow in place of `cost`."""
        return bool(self._header().has_goal)

    @property
    def temperature(self) -> float:
        """Divides the logits of decisions and of `confidence`."""
        return self._header().temperature

    @temperature.setter
    def temperature(self, value: float) -> None:
        self._amend(temperature=value, score_temperature=value)

    @property
    def offset(self) -> float:
        """Is added to every margin. `calibrate` sets it to 0."""
        return self._header().offset

    @offset.setter
    def offset(self, value: float) -> None:
        self._amend(offset=value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A head that was pickled whole in format 1 has its fit in two attributes."""
        old = {name: state.pop(name) for name in ("temperature", "offset") if name in state}
        super().__setstate__({"gradient_samples": None, **state})
        if old:
            self._hold(Layout(self.num_classes, self.in_features), self.reject.weight.device)
            self.temperature, self.offset = old["temperature"], old["offset"]

    def _check_gathered(self) -> None:
        if is_distributed(self.reject.weight):
            raise RuntimeError(
                "FSDP gathers the weights only around forward. On every rank, first call unshard() "
                "on the module given to fully_shard that holds this head, and reshard() after. If "
                "that is the head itself, register_fsdp_forward_method serves too."
            )

    def _class_layer(self) -> ClassLayer:
        return ClassLayer(
            self.linear,
            self.in_features,
            self.num_classes,
            self.logit_scale,
            self.softcap,
            self.scratch_bytes,
            self.gradient_samples,
            self.backend,
        )

    def _reject_logit(self, input: Tensor, cost: float | Tensor, weight: float = 1) -> Tensor:
        like = next(self.reject.parameters(), input)  # a quantised class layer takes any dtype
        term = on_usual_rows(self.reject, input.to(like.dtype)).squeeze(-1)
        if not self.anchored:
            return term
        # This term's optimum is near 0. Scaled down, it is not thrown far by Adam's steps.
        anchor = arguments.log_mass(cost, tuple(term.shape), term)
        return term.to(anchor.dtype) * (weight * self.in_features**-0.5) + anchor

    def _loss(
        self, input: Tensor, target: Target, given: float | Tensor | None, decides: bool
    ) -> Tensor | tuple[Tensor, Decision]:
        layer, cost = self._class_layer(), self.cost if given is None else given
        with layer.checks(input):
            labels = arguments.row_labels(target, tuple(input.shape[:-1]), input, self.ignore_index)
            if labels is not None:
                input = without_ignored(input, labels, self.ignore_index)
                if isinstance(cost, Tensor) and cost.dim():
                    cost = arguments.row_fractions("cost", cost, tuple(labels.shape), input)
                    cost = torch.where(labels == self.ignore_index, 0, cost)
        with layer.source(input) as source:
            # GCE and MAE would trade the term against overconfidence, so they leave it at 0.
            reject = self._reject_logit(input, cost, weight=self.phi not in ("gce", "mae"))
            anchor = CHOW if self.anchored else UNANCHORED
            step = losses.check_loss(source, target, cost, reject, anchor, self.options())
            if decides:
                with torch.no_grad():
                    call, finish = self._check_decision(
                        source, input, None if given is None else cost
                    )
        if not decides:
            return losses.loss(step)
        loss, found = deciding.run_with_loss(step, call)
        with torch.no_grad():
            return loss, finish(found)

    def _summary(self, input: Tensor, temperature: float | Tensor) -> Summary:
        with self._class_layer().source(input) as source:
            call = deciding.check_summary(source.heated(temperature), self.backend)
        return deciding.summarise(call)

    def _scores(self, summary: Summary, reject: Tensor, temperature: float | Tensor) -> rule.Scores:
        """`reject` is the reject logit at a cost of 0."""
        return rule.Scores.of(
            summary, reject if self.anchored else reject / temperature - summary.best
        )

    def _check_decision(
        self, source: Source, input: Tensor, given: float | Tensor | None
    ) -> tuple[DecisionCall | SummaryCall, Callable[[Any], Decision]]:
        """What to read from the logits, and what turns that into the head's decision."""
        fit, cost = self._fit(), self.cost if given is None else given
        header, needs_fit = fit.header, given is not None and not self.anchored
        temperature, is_fitted = header.score_temperature, header.is_fitted > 0
        if self.anchored:  # one class alone would always be certain
            inputs.check_two_classes(self.num_classes)
        source = source.heated(temperature)
        if is_fitted is False:  # known on the CPU alone; it spares the summary
            if needs_fit:
                raise ValueError(_COST_IS_LEARNT)
            reject = self._reject_logit(input, cost)
            prediction = deciding.check_prediction(source, reject, self.anchored, self.backend)
            return prediction, lambda made: made.shifted(header.offset) if header.offset else made

        reject = self._reject_logit(input, 0.0)
        threshold = rule.threshold_at(cost, source.rows, source.like)

        def finish(summary: Summary) -> Decision:
            scores = self._scores(summary, reject, temperature)
            margin = rule.margin(fit, scores, input, threshold, follows_goal=given is None)
            if isinstance(is_fitted, Tensor):
                margin = torch.where(is_fitted, margin, self._trained_margin(summary, reject, cost))
                if needs_fit:
                    margin = margin + ranges.forbid(~is_fitted, _COST_IS_LEARNT)
            return decide(summary.label, margin + header.offset)

        return deciding.check_summary(source, self.backend), finish

    def _trained_margin(self, summary: Summary, reject: Tensor, cost: float | Tensor) -> Tensor:
        """The margin of an uncalibrated head, from a summary."""
        if not self.anchored:
            return torch.where(summary.log_odds.isnan(), torch.nan, reject - summary.best)
        anchor = arguments.log_mass(cost, tuple(reject.shape), reject)
        return reject + anchor - F.logsigmoid(summary.log_odds)
