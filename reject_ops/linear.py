"""The losses and the decisions of a linear output layer, without ever holding its logits."""

from collections.abc import Sequence

from torch import Tensor

from ._core.decision import Decision
from ._core.labels import Target
from ._core.objective import ODDS, UNANCHORED, LossOptions, Phi
from ._core.statistics import RowStatistics
from ._ops import deciding, deferral, losses, sources
from ._ops.agreement import errors_shared


def linear_reject_loss(
    input: Tensor,
    linear_weight: Tensor,
    target: Target,
    cost: float | Tensor,
    *,
    linear_bias: Tensor | None = None,
    reject_logit: Tensor | None = None,
    anchored: bool = False,
    logit_scale: float | Tensor = 1.0,
    softcap: float | None = None,
    scratch_bytes: int | None = None,
    gradient_samples: int | None = None,
    phi: Phi = "ce",
    q: float | Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    backend: str = "auto",
) -> Tensor:
    """`reject_loss(F.linear(input, linear_weight, linear_bias), ...)`, a chunk at a time.

    Args:
        input: Hidden states, (..., D).
        linear_weight: (K + 1, D) with the reject row last, or (K, D) with `reject_logit`. A DTensor
            may be sharded along its rows.
        target: Class indices, shaped (...); probabilities, (..., K); or `WeightedLabels`, (..., M).
        linear_bias: One entry for each row of the weight. -inf masks a class, under `softcap` too.
        reject_logit: Shaped like `target`. It is not scaled or capped.
        anchored: Take `reject_logit` as an offset from the logsumexp of the class logits.
        logit_scale: Multiplies the layer's output. A 0-dimensional tensor may be learnt.
        softcap: Then replaces each logit z by softcap * tanh(z / softcap).
        scratch_bytes: Bounds the working memory: 224 MiB on the CPU and 2 GiB on a GPU by
            default, and never less than one row's.
        gradient_samples: M, such as 1024, makes the layer's gradients unbiased estimates from at
            most about M classes a row, which spares two of a step's three matrix products. The
            loss stays exact. It draws from PyTorch's generator. None gives the exact gradient.
        cost, phi, q, weight, ignore_index, reduction, label_smoothing, backend: As in
            `reject_loss`.
    """
    options = LossOptions(phi, q, weight, ignore_index, reduction, label_smoothing, backend)
    with errors_shared(linear_weight):
        source = sources.from_layer(
            input,
            linear_weight,
            linear_bias,
            logit_scale,
            softcap,
            scratch_bytes,
            target,
            ignore_index,
            gradient_samples=gradient_samples,
        )
        anchor = ODDS if anchored else UNANCHORED
        call = losses.check_loss(source, target, cost, reject_logit, anchor, options)
    return losses.loss(call)


def linear_row_statistics(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor | None = None,
    *,
    tail: int = 0,
    moment: str | None = None,
    linear_bias: Tensor | None = None,
    logit_scale: float | Tensor = 1.0,
    softcap: float | None = None,
    scratch_bytes: int | None = None,
    gradient_samples: int | None = None,
    ignore_index: int = -100,
    backend: str = "auto",
) -> RowStatistics:
    """`row_statistics` of a linear layer's output, a chunk at a time. See `linear_reject_loss`.

    The last `tail` rows of the weight are not classes.
    """
    with errors_shared(linear_weight):
        source = sources.from_layer(
            input,
            linear_weight,
            linear_bias,
            logit_scale,
            softcap,
            scratch_bytes,
            target,
            ignore_index,
            gradient_samples=gradient_samples,
        )
        call = losses.check_statistics(source, target, tail, moment, ignore_index, backend)
    return losses.statistics(call)


def linear_defer_loss(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    expert: Tensor,
    *,
    linear_bias: Tensor | None = None,
    logit_scale: float | Tensor = 1.0,
    softcap: float | None = None,
    scratch_bytes: int | None = None,
    gradient_samples: int | None = None,
    phi: Phi = "ce",
    q: float | Tensor | None = None,
    consult_cost: float | Sequence[float] | Tensor = 0.0,
    alpha: float = 1.0,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    backend: str = "auto",
) -> Tensor:
    """`defer_loss` of a linear layer's output, a chunk at a time. See `linear_reject_loss`.

    The weight has K rows for the classes, and then one for each expert.
    """
    options = LossOptions(phi, q, weight, ignore_index, reduction, 0.0, backend)
    with errors_shared(linear_weight):
        source = sources.from_layer(
            input,
            linear_weight,
            linear_bias,
            logit_scale,
            softcap,
            scratch_bytes,
            target,
            ignore_index,
            gradient_samples=gradient_samples,
        )
        call = deferral.check(source, target, expert, alpha, consult_cost, options)
    return deferral.loss(call)


def linear_predict(
    input: Tensor,
    linear_weight: Tensor,
    *,
    linear_bias: Tensor | None = None,
    reject_logit: Tensor | None = None,
    anchored: bool = False,
    logit_scale: float | Tensor = 1.0,
    softcap: float | None = None,
    scratch_bytes: int | None = None,
    backend: str = "auto",
) -> Decision:
    """`predict` on a linear layer's output, a chunk at a time. See `linear_reject_loss`."""
    with errors_shared(linear_weight):
        source = sources.from_layer(
            input, linear_weight, linear_bias, logit_scale, softcap, scratch_bytes
        )
        call = deciding.check_prediction(source, reject_logit, anchored, backend)
    return deciding.decide(call)
