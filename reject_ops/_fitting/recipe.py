"""The whole fit, for any source of logits: a temperature, a regression, and then thresholds."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor

from .._ops.sources import Source
from . import goal as goals
from . import rule
from .goal import Goal
from .inputs import Counted, check_finite
from .progress import progress
from .regression import regress
from .rule import Scores
from .stored import Layout
from .temperature import best_temperature

_HELD_LOGITS = 1 << 23  # so many may be made once and kept while the temperature is searched for
_LEAST_GAIN = 2.0  # of log-likelihood; chance alone gives more to 1 calibrated model in 20
_FEWEST_TO_SPLIT = 3000  # with fewer rows, a guarantee gains more from all of them than from a fit
_CHUNK_ROWS = 1024
_CALLER = 4  # the user's frame, as a warning's stacklevel in `_thresholds`


class Model(NamedTuple):
    """Each function takes the places of some rows."""

    source: Callable[[Tensor], AbstractContextManager[Source]]
    scores: Callable[[Tensor, float], Scores]  # at a temperature
    backend: str = "auto"


def _shuffled(count: int) -> Tensor:
    """The same on every rank and in every run. PyTorch's own generator is left alone."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(0), device="cpu")


def _split(rows: Counted) -> tuple[Tensor, Tensor]:
    """A third of the rows or groups to learn from, and the rest to prove the guarantee on."""
    ids = torch.arange(len(rows.place), device="cpu") if rows.groups is None else rows.groups
    count = int(ids.max()) + 1
    learns = _shuffled(count)[ids] < count // 3
    return learns.nonzero()[:, 0], (~learns).nonzero()[:, 0]


def _temperature(model: Model, rows: Counted, among: Tensor, classes: int) -> float:
    """From a sample whose dozen or so trials cost about one pass over all the rows."""
    held = min(_HELD_LOGITS // classes, 1 << 18)
    size = max(held, 256, min(len(rows.place) // 12, 2048))
    sample = among[_shuffled(len(among))[:size]].sort().values
    with model.source(rows.place[sample]) as source:
        if len(sample) <= max(held, 256):
            source = source._replace(data=source.held())
    return best_temperature(source, rows.target[sample], -1, model.backend, _LEAST_GAIN)


def _read(model: Model, place: Tensor, temperature: float, classes: int) -> Scores:
    parts = []
    with progress("reading the validation rows", len(place)) as bar:
        for chunk in place.split(max(_CHUNK_ROWS, min(_HELD_LOGITS // classes, 1 << 16))):
            parts.append([part.cpu() for part in model.scores(chunk, temperature)])
            bar.update(len(chunk))
    return Scores._make(map(torch.cat, zip(*parts, strict=True)))


def _thresholds(goal: Goal, sample: goals.Sample, label: Tensor, classes: int, rows: int) -> Tensor:
    if goal.per_class:
        return goals.class_offsets(goal, sample, label, classes, rows, _CALLER)
    if goal.coverage is None and goal.accepted_error is None:
        threshold = 0.0 if goal.cost is None else rule.break_even(goal.cost)
    else:
        threshold = goals.offset(goal, sample, rows, _CALLER)
    return torch.full((classes,), threshold, dtype=torch.float32, device="cpu")


def fit(
    model: Model,
    rows: Counted,
    features: Tensor | None,
    goal: Goal,
    layout: Layout,
    trusts_features: bool = False,
) -> Tensor:
    """The packed fit. `features` has all the rows, flattened.

    A guarantee is proved on rows that had no say in how rows are ranked. So either some are set
    aside for it, or the ranking stays that of the model's own confidence.
    """
    count, classes = len(rows.place), layout.classes
    learning = proving = torch.arange(count, device="cpu")
    keep_order = goal.miss is not None
    if keep_order and (count >= _FEWEST_TO_SPLIT or trusts_features):
        first, rest = _split(rows)
        if len(first):
            learning, proving, keep_order = first, rest, False

    temperature = _temperature(model, rows, learning, classes)
    score_temperature = 1.0 if keep_order else temperature
    label, scores = _read(model, rows.place, score_temperature, classes)
    features = scores[:, :0] if features is None else features[rows.place].cpu()
    check_finite("scores", scores, rows.place)
    check_finite("features", features, rows.place)
    wrong = label != rows.target.cpu()

    def of(index: Tensor, values: Tensor) -> Tensor:
        return values if len(index) == count else values[index]

    def groups_of(index: Tensor) -> Tensor | None:
        return None if rows.groups is None else rows.groups[index]

    seen = of(learning, scores), of(learning, features), label[learning], ~wrong[learning]
    weights, terms = regress(*seen, classes, groups_of(learning), keep_order)
    odds = [
        rule.log_odds(weights, terms[label[chunk]], scores[chunk], features[chunk]).float()
        for chunk in proving.split(16 * _CHUNK_ROWS)
    ]
    sample = goals.Sample(-torch.cat(odds), wrong[proving], groups_of(proving))
    header = layout.header(
        is_fitted=1,
        has_goal=(goal.cost, goal.coverage, goal.accepted_error) != (None, None, None),
        temperature=temperature,
        score_temperature=score_temperature,
    )
    thresholds = _thresholds(goal, sample, label[proving], classes, count)
    return layout.packed(header, weights, terms, thresholds)
