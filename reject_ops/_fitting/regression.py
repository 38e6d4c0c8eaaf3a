"""A logistic regression for whether the best class is right, which grows only as the data allow.

It starts as the first score, taken as the log odds. Cross-validation then offers it, in turn: a
slope and an intercept; the other scores; a shrunk term for each predicted class; shrunk weights for
the features. Each is kept only if it clearly lowers the loss on held-out rows.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .progress import progress

_FOLDS = 4
_RUNS = 32  # of consecutive rows, which may be alike; they are dealt to the folds in turn
_FEWEST_ROWS = 40
_MOST_CHOOSING_ROWS = 100_000
_FIRST_GAIN, _FURTHER_GAIN = 1.5, 1.0  # in standard errors; the simple score is often exactly right
_WORST_LOSS = 15.0  # of one row, which could otherwise swamp the standard error
_SLOPE = 2  # coefficients: the intercept, and the first score's
_CLASS_PENALTIES = (64.0, 16.0, 4.0, 1.0, 0.25)


class Regression(NamedTuple):
    weights: Tensor  # of the scores, then of the features
    terms: Tensor  # one for each class; they hold the intercept


class _Data(NamedTuple):
    scores: Tensor  # (N, 1 + S), after a column of ones
    features: Tensor  # (N, F), standardised
    label: Tensor  # numbered among the classes that occur
    sign: Tensor  # 1 where the row is right, and -1 where it is wrong


class _Shape(NamedTuple):
    """What may move. A penalty is the precision of a normal prior, and inf leaves its part out."""

    scores: int = 0
    class_penalty: float = math.inf
    feature_penalty: float = math.inf


class _Model(NamedTuple):
    """A row for each of several fits, which share each pass over the data."""

    scores: Tensor
    classes: Tensor
    features: Tensor

    def log_odds(self, data: _Data, shape: _Shape) -> Tensor:
        odds = self.scores @ data.scores.t()
        if shape.class_penalty < math.inf:
            odds += self.classes.index_select(1, data.label)
        if shape.feature_penalty < math.inf:
            odds += self.features @ data.features.t()
        return odds


class _Objective:
    """The penalised loss of a step from `start`, in units in which its curvature is about 1."""

    def __init__(self, data: _Data, counted: Tensor, start: _Model, shape: _Shape) -> None:
        self.data, self.counted, self.start, self.shape = data, counted, start, shape
        p = start.log_odds(data, shape).mean(0).sigmoid()
        curvature = (p * (1 - p)).clamp(min=1e-4).double()
        free = data.scores[:, : shape.scores].double()
        hessian = (free.t() * curvature) @ free + torch.eye(shape.scores, device="cpu")
        self.basis = torch.linalg.cholesky(hessian).inverse().float()
        classes = data.label.bincount(curvature, start.classes.shape[1])
        self.class_units = (classes + shape.class_penalty).rsqrt().float()
        self.feature_unit = (float(curvature.sum()) + shape.feature_penalty) ** -0.5
        self.sizes = [
            shape.scores,
            len(classes) * (shape.class_penalty < math.inf),
            data.features.shape[1] * (shape.feature_penalty < math.inf),
        ]
        self.first: float | None = None

    def model(self, step: Any) -> _Model:
        steps = torch.from_numpy(step).float().view(len(self.counted), -1)
        (scores, classes, features), start = steps.split(self.sizes, 1), self.start
        unmoved = start.scores.shape[1] - self.shape.scores
        return _Model(
            start.scores + F.pad(scores @ self.basis, (0, unmoved)),
            start.classes + (classes * self.class_units if classes.numel() else 0),
            start.features + (features * self.feature_unit if features.numel() else 0),
        )

    def __call__(self, step: Any) -> tuple[float, Any]:
        data, shape, model = self.data, self.shape, self.model(step)
        against = model.log_odds(data, shape).mul_(-data.sign)
        loss = F.softplus(against).mul_(self.counted).sum(dtype=torch.float64)
        slope = against.sigmoid_().mul_(self.counted).mul_(-data.sign)

        moved = model.scores[:, : shape.scores].clone()  # a weak prior for the simple score
        moved[:, 1] -= 1
        loss += moved.square().sum() / 2
        gradients = [((slope @ data.scores)[:, : shape.scores] + moved) @ self.basis.t()]
        if self.sizes[1]:
            loss += shape.class_penalty / 2 * model.classes.square().sum()
            sums = torch.stack([data.label.bincount(row, self.sizes[1]) for row in slope])
            gradients.append((sums + shape.class_penalty * model.classes) * self.class_units)
        if self.sizes[2]:
            loss += shape.feature_penalty / 2 * model.features.square().sum()
            sums = slope @ data.features + shape.feature_penalty * model.features
            gradients.append(sums * self.feature_unit)
        if self.first is None:  # so that the tolerance is relative to what has been gained
            self.first = float(loss)
        return float(loss) - self.first, torch.cat(gradients, 1).flatten().double().numpy()


def _solve(data: _Data, counted: Tensor, start: _Model, shape: _Shape) -> _Model:
    """`counted` (fits, N) is 1 for the rows that each fit sees."""
    from scipy import optimize  # slow to import

    objective = _Objective(data, counted, start, shape)
    options = {"maxiter": 100, "ftol": 1e-4, "gtol": 0.02}
    step = np.zeros(len(counted) * sum(objective.sizes))
    found = optimize.minimize(objective, step, jac=True, method="L-BFGS-B", options=options)
    return objective.model(found.x)


class _Trial(NamedTuple):
    shape: _Shape
    model: _Model
    losses: Tensor  # of each row, under the fit that did not see it


def _choose(data: _Data, fold: Tensor, simple: _Model, keep_order: bool, bar: Any) -> _Trial:
    counted = (fold != torch.arange(_FOLDS, device="cpu")[:, None]).float()

    def scored(shape: _Shape, model: _Model) -> _Trial:
        odds = model.log_odds(data, shape).gather(0, fold[None])[0]
        return _Trial(shape, model, F.softplus(-data.sign * odds).clamp(max=_WORST_LOSS).double())

    def offered(kept: _Trial, shapes: Iterable[_Shape]) -> _Trial:
        """The shapes grow freer, so the first that is no better ends the search."""
        best = kept
        for shape in shapes:
            trial = scored(shape, _solve(data, counted, best.model, shape))
            bar.update()
            if not trial.losses.sum() < best.losses.sum():
                break
            best = trial
        spread, gain = torch.std_mean(kept.losses - best.losses)
        needed = _FURTHER_GAIN if kept.shape.scores else _FIRST_GAIN
        return best if gain > needed * spread / len(fold) ** 0.5 else kept

    best = scored(_Shape(), _Model._make(part.expand(_FOLDS, -1) for part in simple))
    best = offered(best, [_Shape(_SLOPE)])
    if keep_order:
        return best
    best = offered(best, [_Shape(data.scores.shape[1])])
    base = best.shape._replace(scores=max(best.shape.scores, _SLOPE))
    if simple.classes.numel() > 1:
        best = offered(best, (base._replace(class_penalty=p) for p in _CLASS_PENALTIES))
    if simple.features.numel():
        base = base._replace(class_penalty=best.shape.class_penalty)
        penalties = (len(fold) / 4**i for i in range(1 + int(math.log(len(fold), 4))))
        best = offered(best, (base._replace(feature_penalty=p) for p in penalties))
    return best


def _folds(rows: int, groups: Tensor | None) -> Tensor:
    if groups is not None and int((ids := groups.unique(return_inverse=True)[1]).max()) >= _FOLDS:
        return ids % _FOLDS
    return torch.arange(rows, device="cpu") * _RUNS // rows % _FOLDS


def regress(
    scores: Tensor,
    features: Tensor,
    label: Tensor,
    right: Tensor,
    classes: int,
    groups: Tensor | None = None,
    keep_order: bool = False,
) -> Regression:
    """Takes finite tensors on the CPU. With `keep_order`, the result rises with the first score."""
    rows, features = len(right), features.float()
    mean = spread = features.new_ones(features.shape[1])
    if features.numel():
        spread, mean = torch.std_mean(features, 0, correction=0)
        spread = spread.masked_fill(spread <= 1e-6 * mean.abs(), math.inf)
    seen, label = label.unique(return_inverse=True)
    ones_first = F.pad(scores.float(), (1, 0), value=1.0)
    data = _Data(ones_first, (features - mean).div_(spread), label, right.float() * 2 - 1)
    model = _Model._make(mean.new_zeros(1, n) for n in (ones_first.shape[1], len(seen), len(mean)))
    model.scores[0, 1] = 1

    if rows >= _FEWEST_ROWS:
        with progress("choosing the rejector") as bar, torch.autocast("cpu", enabled=False):
            some = slice(None, None, -(-rows // _MOST_CHOOSING_ROWS))
            sample = _Data._make(part[some].contiguous() for part in data)
            shape, folds, _ = _choose(sample, _folds(rows, groups)[some], model, keep_order, bar)
            if shape.scores:
                start = _Model._make(part.mean(0, keepdim=True) for part in folds)
                found = _solve(data, torch.ones_like(data.sign)[None], start, shape)
                model = found if found.scores[0, 1] > 0 or not keep_order else model

    weights = model.features[0] / spread
    intercept = model.scores[0, 0] - (weights.double() * mean).sum().float()
    terms = mean.new_zeros(classes).index_copy(0, seen, model.classes[0]) + intercept
    return Regression(torch.cat([model.scores[0, 1:], weights]), terms)
