"""Trains a classifier that may refuse to answer, on scikit-learn's 8 × 8 digits."""

import torch
from sklearn.datasets import load_digits

from reject_ops import predict, reject_loss, report

COST = 0.1  # of a refusal, where a wrong answer costs 1
CLASSES = 10

torch.manual_seed(0)
pixels, digits = load_digits(return_X_y=True)
x, y = torch.tensor(pixels, dtype=torch.float32) / 16, torch.tensor(digits)
train, test = slice(1200), slice(1200, None)

# One output more than there are classes: the last is the reject logit.
model = torch.nn.Sequential(
    torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, CLASSES + 1)
)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
for _ in range(150):
    for batch in torch.randperm(len(x[train])).split(100):
        loss = reject_loss(model(x[batch]), y[batch], COST, backend="fused")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

print(f"Held-out digits, at a cost of {COST} for each refusal:")
print(report(predict(model(x[test])), y[test], COST))
