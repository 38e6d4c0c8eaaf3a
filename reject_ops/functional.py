"""The losses on logits."""

from collections.abc import Sequence

from torch import Tensor

from ._core.labels import Target
from ._core.objective import ODDS, UNANCHORED, LossOptions, Phi
from ._core.statistics import RowStatistics
from ._ops import deferral, losses, sources
from ._ops.agreement import errors_shared


def reject_loss(
    input: Tensor,
    target: Target,
    cost: float | Tensor,
    *,
    phi: Phi = "ce",
    q: float | Tensor | None = None,
    reject_logit: Tensor | None = None,
    anchored: bool = False,
    dim: int = 1,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    inplace: bool = False,
    backend: str = "auto",
) -> Tensor:
    """Φ(u, y) + (1 - cost) Φ(u, reject), the loss of Cao et al. (2022).

    Args:
        input: Logits, with K classes and then the reject logit along `dim`. A DTensor may be
            sharded along `dim`.
        target: Class indices in [0, K), shaped like `input` without `dim`; probabilities, with K
            entries along `dim`; or `WeightedLabels`, with a few.
        cost: The cost of rejecting, in [0, 1], where a wrong answer costs 1. A tensor broadcasts
            to the rows.
        phi: "ce", "gce", "mae", "squared", "least_squares", a `FromLogProb`, or any callable
            `(logits, target) -> one loss a row`.
        q: GCE's exponent, in [0, 1]; 0.7 by default.
        reject_logit: One a row. `input` then holds only the K classes.
        anchored: Take `reject_logit` as an offset from the logsumexp of the class logits.
        dim: The class dimension. Use -1 for (B, T, C).
        weight: K class weights. `weight[y]` scales the whole row.
        ignore_index: A target whose row is left out.
        reduction: "mean", "sum" or "none", as in `F.cross_entropy`.
        label_smoothing: For CE; smooths both terms over the K + 1 entries.
        inplace: Let backward write the gradient over `input`, which must not be read afterwards.
        backend: "auto" uses the kernels wherever they apply, "fused" uses them or raises, and
            "reference" is plain PyTorch.

    Returns:
        The loss: float64 for float64 input, and float32 otherwise.
    """
    anchor = ODDS if anchored else UNANCHORED
    options = LossOptions(phi, q, weight, ignore_index, reduction, label_smoothing, backend)
    with errors_shared(input):
        source = sources.from_logits(input, dim)
        call = losses.check_loss(source, target, cost, reject_logit, anchor, options, inplace)
    return losses.loss(call)


def row_statistics(
    input: Tensor,
    target: Tensor | None = None,
    *,
    tail: int = 0,
    moment: str | None = None,
    dim: int = 1,
    ignore_index: int = -100,
    backend: str = "auto",
) -> RowStatistics:
    """A few differentiable numbers for each row, from which a loss of your own runs fused.

    Args:
        input: Logits. A DTensor may be sharded along `dim`.
        target: Class indices, or None.
        tail: How many trailing columns are not classes, such as 1 for a reject logit.
        moment: What `extra` holds: "exp_squared" for Σ exp(u_k - shift)² without the label, or
            "sum" for Σ (u_k - shift) over all classes.
        dim, ignore_index, backend: As in `reject_loss`.
    """
    with errors_shared(input):
        source = sources.from_logits(input, dim)
        call = losses.check_statistics(source, target, tail, moment, ignore_index, backend)
    return losses.statistics(call)


def defer_loss(
    input: Tensor,
    target: Tensor,
    expert: Tensor,
    *,
    phi: Phi = "ce",
    q: float | Tensor | None = None,
    consult_cost: float | Sequence[float] | Tensor = 0.0,
    alpha: float = 1.0,
    dim: int = 1,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    backend: str = "auto",
) -> Tensor:
    """Learning to defer: to one expert (Mozannar and Sontag, 2020), or to several (Verma, Barrejón
    and Nalisnick, 2023).

        (alpha if any expert is right, else 1) Φ(u, y) + Σ_j [expert j is right] Φ(u, K + j)

    Args:
        input: Logits, with K classes and then one logit for each expert along `dim`.
        target: Class indices.
        expert: The experts' answers: shaped like `target` for one, with a last dimension of J for
            several. A bool tensor says instead whether each was right, and a floating-point one
            gives the probability of that.
        consult_cost: What asking an expert costs beside their errors, in [0, 1]: one number, one
            for each expert, or a tensor that broadcasts to `expert`. It needs a built-in `phi`.
        alpha: The weight of the class term where an expert is right. Below 1, the model spends
            less of itself on those examples; only 1 is consistent.
        phi, q, dim, weight, ignore_index, reduction, backend: As in `reject_loss`.
    """
    options = LossOptions(phi, q, weight, ignore_index, reduction, 0.0, backend)
    with errors_shared(input):
        source = sources.from_logits(input, dim)
        call = deferral.check(source, target, expert, alpha, consult_cost, options)
    return deferral.loss(call)
