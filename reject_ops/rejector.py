"""Rejectors for a frozen model, trained on whether its best class was right."""

import contextlib
import math
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ._core import arguments, ranges
from ._core.arguments import from_numpy, log_mass
from ._core.decision import Decision, decide
from ._core.dtypes import in_compute_type, moved
from ._core.torch_internals import KeepsBufferDtypes
from ._core.tracing import can_read
from ._fitting import inputs, recipe, rule
from ._fitting.goal import Goal
from ._fitting.regression import regress
from ._fitting.stored import HoldsFit, Layout
from ._ops import deciding, sources

_NOT_FITTED = "this Rejector is not fitted: call fit, or load a fitted one's state_dict"
_NO_GOAL = "this Rejector was fitted with no goal, so the call needs a cost"
_OTHER_LAYOUT = "the loaded fit has another num_classes, num_features or probabilities"
_NOT_LOGITS = "input holds probabilities: pass logits, or fit a Rejector with probabilities=True"
_NOT_PROBABILITIES = (
    "with probabilities=True, input must be in [0, 1], and each row's classes must sum to 1, so "
    "the top few alone will not do. For logits or log-probabilities, leave that option out."
)
_NOT_A_CONFIDENCE = (
    "confidence must be the best class's probability, in [0, 1]. For logits, pass "
    "logits.softmax(-1).amax(-1)."
)


def _logits(input: Tensor, layout: Layout) -> Tensor:
    """(..., K), from scores shaped (..., columns)."""
    if not layout.probabilities:
        return F.pad(input, (1, 0)) if layout.columns == 1 else input
    p = in_compute_type(input, input)
    least, most = (0.95, 1.1) if layout.columns > 1 else (0, 1)  # room for rounding
    total = p.sum(-1)
    bad = (p.amin(-1) < 0) | (total < least) | (total > most)
    p = p + ranges.forbid(bad, _NOT_PROBABILITIES)
    return torch.cat([(-p).log1p(), p.log()], -1) if layout.columns == 1 else p.log()


def _scores(input: Tensor, layout: Layout, temperature: float | Tensor) -> rule.Scores:
    source = sources.from_logits(_logits(input, layout), -1).heated(temperature)
    return rule.Scores.of(deciding.summarise(deciding.check_summary(source)))


def _check_logits(input: Tensor, layout: Layout) -> None:
    """A glance at a batch's first rows. A binary model's logits say less, so it takes many."""
    if layout.probabilities or input.dim() < 2 or not can_read(input):
        return
    if layout.columns > 1:
        _forbid(inputs.look_like_probabilities(input[: inputs.TELLING_ROWS], -1), _NOT_LOGITS)
    elif input.numel() >= 10 * inputs.TELLING_ROWS:
        _forbid(inputs.look_like_probabilities(input, -1), _NOT_LOGITS)


def _tensor(value: Any, device: torch.device) -> Any:
    """An array is moved to the device. A tensor is left for the checks."""
    if isinstance(value, Tensor) or not isinstance(tensor := from_numpy(value), Tensor):
        return value
    return moved(tensor, device)


def _features(features: Tensor | None, input: Tensor) -> Tensor | None:
    """(..., F), for scores shaped (..., columns)."""
    if features is None:
        return None
    arguments.check_tensor("features", features := _tensor(features, input.device), input.device)
    rows = tuple(input.shape[:-1])
    if features.shape != rows and features.shape[:-1] != rows:
        raise ValueError(
            f"features is shaped {tuple(features.shape)}; it must start with the rows' shape, "
            f"{rows}, and may have one more dimension"
        )
    return features.detach()[..., None] if features.shape == rows else features.detach()


def _forbid(bad: bool | Tensor, message: str) -> Tensor | int:
    """As `ranges.forbid`, for a flag of a fit's header."""
    if isinstance(bad, Tensor):
        return ranges.forbid(bad, message)
    if bad:
        raise ValueError(message)
    return 0


class Rejector(HoldsFit):
    """Learns from any classifier's scores when it is right, and rejects so as to meet one goal.

    Args:
        cost: Minimise the zero-one-c risk at this cost of rejecting.
        coverage, accepted_error, confidence_level: As in `fit_offset`.
        per_class: Hold `accepted_error` for every predicted class at once.
        probabilities: The scores are probabilities, not logits.
        num_classes, num_features: Size the state before a fit, for loaders that cannot resize it.
            A binary model's one score counts as 1 class.
    """

    def __init__(
        self,
        cost: float | None = None,
        *,
        coverage: float | None = None,
        accepted_error: float | None = None,
        confidence_level: float | None = 0.95,
        per_class: bool = False,
        probabilities: bool = False,
        num_classes: int = 0,
        num_features: int = 0,
    ) -> None:
        super().__init__()
        self._goal = Goal.checked(cost, coverage, accepted_error, confidence_level, per_class)
        if num_classes < 0 or num_features < 0:
            raise ValueError(f"sizes must not be negative, got {num_classes} and {num_features}")
        self._hold(Layout(num_classes, num_features, bool(probabilities)), None)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("cost", "coverage", "accepted_error"):
            raise AttributeError(
                f"a Rejector's goal is part of its fit: build and fit one with {name}={value}, or "
                "pass cost= to the call"
            )
        super().__setattr__(name, value)

    def fit(
        self,
        input: Tensor,
        target: Tensor,
        *,
        features: Tensor | None = None,
        groups: Tensor | None = None,
        ignore_index: int = -100,
    ) -> Self:
        """Fits on rows that the classifier was not trained on, and moves to their device.

        Args:
            input: (..., K) scores of the classes; or (N,) or (..., 1), those of a binary model's
                class 1.
            target: (...) class indices.
            features: (..., F) other numbers that may tell of errors, such as hidden states.
            groups: For each row, the text, patient or other unit whose rows are not independent.
        """
        if self._goal == Goal() and self._header().has_goal:
            raise ValueError("a loaded fit's goal cannot be fitted again: build a Rejector with it")
        arguments.check_floats("input", input := _tensor(input, self._extra_state.device))
        given = tuple(input.shape)
        input = input.detach()[..., None] if input.dim() <= 1 else input.detach()
        features, shape = _features(features, input), tuple(input.shape[:-1])
        width = 0 if features is None else features.shape[-1]
        layout = Layout(input.shape[-1], width, self._layout.probabilities)
        if tuple(getattr(target, "shape", shape)) != shape or not layout.columns:
            raise ValueError(
                f"target is shaped {tuple(target.shape)} and input {given}; they must be (...) "
                "and (..., K), with the classes last. For a binary model's scores s, pass "
                "s.reshape(-1) and target.reshape(-1)."
            )
        target = inputs.class_indices(target, shape, input.device)
        rows = inputs.Counted.of(target, groups, layout.classes, ignore_index)
        flat = input.reshape(-1, layout.columns)
        if not layout.probabilities and inputs.look_like_probabilities(flat[rows.place[:1000]], 1):
            raise ValueError(_NOT_LOGITS)

        model = recipe.Model(
            lambda at: contextlib.nullcontext(sources.from_logits(_logits(flat[at], layout), -1)),
            lambda at, temperature: _scores(flat[at], layout, temperature),
        )
        features = None if features is None else features.reshape(len(flat), width)
        packed = recipe.fit(model, rows, features, self._goal, layout, trusts_features=width > 0)
        self.to(input.device).set_extra_state(packed)
        return self

    def forward(
        self, input: Tensor, *, features: Tensor | None = None, cost: float | Tensor | None = None
    ) -> Decision:
        """`input` and `features` have the form that `fit` saw. `cost` replaces the goal."""
        fit, layout = self._fit(), self._layout
        header, device = fit.header, fit.packed.device
        zero = _forbid(not layout.columns or header.is_fitted == 0, _NOT_FITTED)
        other = (header.columns != layout.columns) | (header.probabilities != layout.probabilities)
        zero = zero + _forbid(other, _OTHER_LAYOUT)
        if cost is None and self._goal.cost is None:
            zero = zero + _forbid(header.has_goal == 0, _NO_GOAL)

        arguments.check_floats("input", input := _tensor(input, device), device)
        input = input.detach()
        input = input[..., None] if layout.columns == 1 and input.dim() <= 1 else input
        features = _features(features, input)
        if input.shape[-1:] != (layout.columns,):
            raise ValueError(
                f"input is shaped {tuple(input.shape)}, but the fit saw (..., {layout.columns})"
            )
        if (width := 0 if features is None else features.shape[-1]) != layout.features:
            raise ValueError(
                f"the call has {width} features a row, but the fit saw {layout.features}: pass "
                "features= as you did to fit"
            )
        _check_logits(input, layout)
        usual = math.inf if self._goal.cost is None else rule.break_even(self._goal.cost)
        shape = tuple(input.shape[:-1])
        threshold = usual if cost is None else rule.threshold_at(cost, shape, input)
        scores = _scores(input, layout, header.score_temperature)
        margin = rule.margin(fit, scores, features, threshold, follows_goal=cost is None)
        return decide(scores.label, margin.detach() + zero)

    def _adopt(self, layout: Layout) -> None:
        """Any fit will do."""


def _confidence_scores(confidence: Tensor) -> Tensor:
    """log p and log(1 - p), so that the model includes any power of the odds."""
    p = confidence.float().clamp(1e-7, 1 - 1e-7)
    p = p + ranges.forbid((confidence < 0) | (confidence > 1.01), _NOT_A_CONFIDENCE)
    return torch.stack([p.log(), (-p).log1p()], -1)


class CorrectnessRejector(KeepsBufferDtypes):
    """For a model that gives only its best class, that class's probability and a hidden state.

    A logistic regression estimates the chance that the class is right, and Chow's rule is applied
    to that. One fit serves every cost. Until it is fitted it is Chow's rule on the confidence.
    """

    weight: Tensor
    bias: Tensor

    def __init__(self, in_features: int, *, device: Any = None) -> None:
        super().__init__()
        weight = torch.zeros(2 + in_features, device=device, dtype=torch.float32)
        weight[0], weight[1] = 1, -1
        self.register_buffer("weight", weight)
        self.register_buffer("bias", weight.new_zeros(()))

    def _checked(self, *given: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        hidden, confidence, label = (_tensor(value, self.weight.device) for value in given)
        arguments.check_floats("hidden", hidden, self.weight.device)
        arguments.check_floats("confidence", confidence, self.weight.device)
        expected = (*confidence.shape, len(self.weight) - 2)
        if hidden.shape != expected:
            raise ValueError(f"hidden is shaped {tuple(hidden.shape)}; it must be {expected}")
        label = arguments.class_indices(label, tuple(confidence.shape), hidden.device)
        return hidden.detach(), confidence.detach(), label

    def forward(
        self, hidden: Tensor, confidence: Tensor, label: Tensor, cost: float | Tensor
    ) -> Decision:
        """`confidence, label` are as from `probs.max(-1)` or `RejectHead.confidence`."""
        hidden, confidence, label = self._checked(hidden, confidence, label)
        with torch.no_grad(), torch.autocast(hidden.device.type, enabled=False):
            x = torch.cat([_confidence_scores(confidence), hidden.float()], -1)
            odds = x @ self.weight.float() + self.bias
            return decide(label, log_mass(cost, tuple(odds.shape), odds) - F.logsigmoid(odds))

    def fit(
        self,
        hidden: Tensor,
        confidence: Tensor,
        label: Tensor,
        target: Tensor | None = None,
        *,
        ignore_index: int = -100,
    ) -> Self:
        """Fits on rows that the model was not trained on. `target` is required."""
        if target is None:
            raise TypeError(
                "fit takes (hidden, confidence, label, target): pass label and target themselves, "
                "not label == target, so that ignored rows can be left out"
            )
        hidden, confidence, label = self._checked(hidden, confidence, label)
        target = inputs.class_indices(target, tuple(label.shape), label.device)
        place, target, _ = inputs.Counted.of(target, None, inputs.ANY_CLASS, ignore_index)
        features = hidden.reshape(label.numel(), -1)[place].cpu()
        log_p, log_rest = _confidence_scores(confidence.flatten()[place]).cpu().unbind(1)
        scores = torch.stack([log_p - log_rest, log_p], 1)
        inputs.check_finite("confidence and hidden state", torch.cat([scores, features], 1), place)
        right = (label.flatten()[place] == target).cpu()
        weights, terms = regress(scores, features, torch.zeros_like(place), right, classes=1)
        self.weight.copy_(torch.cat([weights[:1] + weights[1], -weights[:1], weights[2:]]))
        self.bias.copy_(terms[0])
        return self
