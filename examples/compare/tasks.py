"""The data: Fashion-MNIST, and Gaussian classes whose Bayes risk is known."""

import dataclasses
import functools
import gzip
import urllib.request
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from reject_ops import Decision, zero_one_c_risk

FASHION_URL = "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion"
FASHION_FILES = [
    f"{split}-{kind}-ubyte.gz"
    for split in ("train", "t10k")
    for kind in ("images-idx3", "labels-idx1")
]


class Split(NamedTuple):
    x: Tensor
    y: Tensor


@dataclasses.dataclass
class Task:
    classes: int
    hidden: int  # units in the one hidden layer; 0 for a linear model
    steps: int
    batch: int
    learning_rate: float
    train: Split
    validation: Split
    test: Split
    posterior: Tensor | None = None  # of the test rows, where it is known

    def body(self) -> tuple[nn.Module, int]:
        """A new feature extractor and its width."""
        inputs = self.train.x.shape[1]
        if not self.hidden:
            return nn.Identity(), inputs
        return nn.Sequential(nn.Linear(inputs, self.hidden), nn.ReLU()), self.hidden

    def test_risk(self, decision: Decision, cost: float | Tensor) -> float:
        if self.posterior is None:
            return zero_one_c_risk(decision, self.test.y, cost).item()
        right = self.posterior.gather(1, decision.label[:, None])[:, 0]
        return torch.where(decision.rejected, cost, 1 - right).mean().item()


def download_fashion(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in FASHION_FILES:
        if not (folder / name).exists():
            urllib.request.urlretrieve(f"{FASHION_URL}/{name}", folder / "partial")
            (folder / "partial").rename(folder / name)


@functools.cache
def fashion(folder: Path, epochs: int) -> Task:
    """Xiao, Rasul and Vollgraf (2017). The last 10,000 training images are the validation set."""

    def read(name: str, header: int) -> Tensor:
        data = bytearray(gzip.decompress((folder / name).read_bytes()))
        return torch.frombuffer(data, dtype=torch.uint8, offset=header)

    (x, y), test = (
        Split((read(images, 16).view(-1, 784) / 255 - 0.286) / 0.353, read(labels, 8).long())
        for images, labels in (FASHION_FILES[:2], FASHION_FILES[2:])
    )
    train, validation = Split(x[:50000], y[:50000]), Split(x[50000:], y[50000:])
    return Task(10, 256, epochs * 200, 250, 1e-3, train, validation, test)


def small_fashion(folder: Path) -> Task:
    """Small enough to tune: 20,000 random images to train on, as 48 principal components."""
    whole = fashion(folder, 40)
    chosen = torch.randperm(len(whole.train.y))[:25000]
    x, y = whole.train.x[chosen], whole.train.y[chosen]
    variances, axes = torch.linalg.eigh(x[:20000].t().cov())
    mean, axes = x[:20000].mean(0), axes[:, -48:] / variances[-48:].mean().sqrt()
    x, test = (x - mean) @ axes, Split((whole.test.x - mean) @ axes, whole.test.y)
    train, validation = Split(x[:20000], y[:20000]), Split(x[20000:], y[20000:])
    return Task(10, 128, 1000, 250, 1e-2, train, validation, test)


def gaussians(size: int, seed: int, steps: int) -> Task:
    """1000 equally likely classes in 32 dimensions, with unit noise: the posterior is linear."""
    generator = torch.Generator().manual_seed(seed)
    means = torch.randn(1000, 32, generator=generator) * 0.85

    def sample(rows: int) -> Split:
        y = torch.randint(1000, (rows,), generator=generator)
        return Split(means[y] + torch.randn(rows, 32, generator=generator), y)

    test, validation = sample(20000), sample(10000)
    posterior = (test.x @ means.t() - means.square().sum(1) / 2).softmax(1)
    return Task(1000, 0, steps, 500, 2e-2, sample(size), validation, test, posterior)
