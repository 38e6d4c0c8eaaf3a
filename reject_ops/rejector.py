"""A rejector for a frozen model, trained on whether its best class was right."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ._core import arguments, ranges
from ._core.arguments import log_mass
from ._core.decision import Decision, decide
from ._core.torch_internals import KeepsBufferDtypes
from .calibration import differentiable, minimise

_FOLDS = 4
# Ridge penalties on the standardised hidden state, tried in turn. The first leaves it out.
_PENALTIES = (torch.inf, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 0.003, 0.001)
_CONFIDENCE_FEATURES = 2
_NOT_A_CONFIDENCE = (
    "confidence must be the best class's probability, in [0, 1]. For logits, pass "
    "logits.softmax(-1).amax(-1)."
)


def _features(hidden: Tensor, confidence: Tensor) -> Tensor:
    """log p and log(1 - p) lead, so that the model includes any power of the odds."""
    p = confidence.float().clamp(1e-7, 1 - 1e-7)[..., None]
    return torch.cat([p.log(), (-p).log1p(), hidden.float()], -1)


def _logistic(x: Tensor, right: Tensor, penalty: float, start: Tensor) -> Tensor:
    """Weights for `x`, whose first column is 1."""
    free = 1 + _CONFIDENCE_FEATURES
    width = free if penalty == torch.inf else x.shape[1]
    x, weights = x[:, :width], start[:width].clone().requires_grad_()

    def loss() -> Tensor:
        ridge = penalty / 2 * weights[free:].square().sum() if width > free else 0
        return F.binary_cross_entropy_with_logits(x @ weights, right) + ridge

    minimise(loss, weights, steps=100, tolerance=1e-7)
    return F.pad(weights.detach(), (0, len(start) - width))


class CorrectnessRejector(KeepsBufferDtypes):
    """Estimates the chance that the best class is right, and applies Chow's rule to that.

    It is a logistic regression on the model's confidence and its hidden state. One fit serves
    every cost. Until it is fitted it is Chow's rule on the confidence.
    """

    weight: Tensor
    bias: Tensor

    def __init__(self, in_features: int, *, device: Any = None) -> None:
        super().__init__()
        weight = torch.zeros(_CONFIDENCE_FEATURES + in_features, device=device, dtype=torch.float32)
        weight[0], weight[1] = 1, -1
        self.register_buffer("weight", weight)
        self.register_buffer("bias", weight.new_zeros(()))

    def _check(self, hidden: Tensor, confidence: Tensor) -> None:
        arguments.check_floats("hidden", hidden, self.weight.device)
        arguments.check_floats("confidence", confidence, self.weight.device)
        expected = (*confidence.shape, len(self.weight) - _CONFIDENCE_FEATURES)
        if hidden.shape != expected:
            raise ValueError(f"hidden is shaped {tuple(hidden.shape)}; it must be {expected}")

    def forward(
        self, hidden: Tensor, confidence: Tensor, label: Tensor, cost: float | Tensor
    ) -> Decision:
        """`confidence, label` are as from `probs.max(-1)` or `RejectHead.confidence`."""
        self._check(hidden, confidence)
        label = arguments.class_indices(label, tuple(confidence.shape), hidden.device)
        with torch.no_grad(), torch.autocast(hidden.device.type, enabled=False):
            odds = _features(hidden, confidence) @ self.weight.float() + self.bias
            odds = odds + ranges.forbid((confidence < 0) | (confidence > 1.01), _NOT_A_CONFIDENCE)
            return decide(label, log_mass(cost, tuple(odds.shape), odds) - F.logsigmoid(odds))

    def fit(self, hidden: Tensor, confidence: Tensor, right: Tensor) -> "CorrectnessRejector":
        """Fits on rows that the model was not trained on; `right` is `label == target`.

        Cross-validation over runs of consecutive rows chooses how far to trust the hidden state.
        """
        self._check(hidden, confidence)
        arguments.check_tensor("right", right, hidden.device)
        if right.dtype != torch.bool or right.shape != confidence.shape or right.numel() < _FOLDS:
            raise ValueError(
                f"right must be bool and shaped {tuple(confidence.shape)}, with {_FOLDS} rows or "
                f"more, got {right.dtype} and {tuple(right.shape)}"
            )
        if not ((confidence >= 0) & (confidence <= 1.01)).all():
            raise ValueError(_NOT_A_CONFIDENCE)
        with torch.inference_mode(False), torch.autocast(hidden.device.type, enabled=False):
            x = _features(differentiable(hidden), differentiable(confidence)).flatten(0, -2)
            y = differentiable(right).flatten().float()
            # Smoothed as Platt does, so that a set with no mistakes still has a finite fit.
            y = (y * len(y) + 0.5) / (len(y) + 1)
            spread, mean = torch.std_mean(x, 0)
            spread = spread.masked_fill(spread < 1e-6, torch.inf)
            x = F.pad((x - mean) / spread, (1, 0), value=1.0)
            weights = _logistic(x, y, self._best_penalty(x, y), torch.zeros_like(x[0]))
        self.weight.copy_(weights[1:] / spread)
        self.bias.copy_(weights[0] - (weights[1:] * mean / spread).sum())
        return self

    @staticmethod
    def _best_penalty(x: Tensor, y: Tensor) -> float:
        fold = torch.arange(len(y), device=y.device) * _FOLDS // len(y)
        scores = torch.zeros(len(_PENALTIES))
        for held in (fold == i for i in range(_FOLDS)):
            train, weights = x[~held], torch.zeros_like(x[0])
            for i, penalty in enumerate(_PENALTIES):
                weights = _logistic(train, y[~held], penalty, weights)
                scores[i] += F.binary_cross_entropy_with_logits(x[held] @ weights, y[held]).item()
        return _PENALTIES[int(scores.argmin())]
