"""Trains a classifier that may refuse to answer, on scikit-learn's 8 × 8 digits."""

import torch
from sklearn.datasets import load_digits

from reject_ops import fit_offset, predict, reject_loss, report

COST = 0.1  # of a refusal, where a wrong answer costs 1
CLASSES = 10

torch.manual_seed(0)
pixels, digits = load_digits(return_X_y=True)
x, y = torch.tensor(pixels, dtype=torch.float32) / 16, torch.tensor(digits)
train, validation, test = torch.randperm(len(y)).split([900, 400, len(y) - 1300])

# One output more than there are classes: the last is the reject logit.
model = torch.nn.Sequential(
    torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, CLASSES + 1)
)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
for _ in range(150):
    for batch in train[torch.randperm(len(train))].split(100):
        loss = reject_loss(model(x[batch]), y[batch], COST, phi="gce", backend="fused")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

# Fitting the reject threshold on held-out data usually lowers the risk further.
offset = fit_offset(predict(model(x[validation])), y[validation], COST)

print(f"Held-out digits, at a cost of {COST} for each refusal:")
print(report(predict(model(x[test])).shifted(offset), y[test], COST))
