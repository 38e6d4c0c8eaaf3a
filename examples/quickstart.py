"""Trains a classifier that may refuse to answer, on scikit-learn's 8 × 8 digits."""

import torch
from sklearn.datasets import load_digits

from reject_ops import RejectHead, report

COST = 0.1  # of a refusal, where a wrong answer costs 1
CLASSES = 10

torch.manual_seed(0)
pixels, digits = load_digits(return_X_y=True)
x, y = torch.tensor(pixels, dtype=torch.float32) / 16, torch.tensor(digits)
train, validation, test = torch.randperm(len(y)).split([900, 400, len(y) - 1300])

body = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU())
head = RejectHead(128, CLASSES, COST, backend="fused")  # in place of nn.Linear(128, CLASSES)
optimizer = torch.optim.Adam([*body.parameters(), *head.parameters()], lr=3e-3)
for _ in range(150):
    for batch in train[torch.randperm(len(train))].split(100):
        loss = head(body(x[batch]), y[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

# Learns when the model is right, from rows that it was not trained on.
head.calibrate(body(x[validation]), y[validation])

print(f"Held-out digits, at a cost of {COST} for each refusal:")
print(report(head(body(x[test])), y[test], COST))
