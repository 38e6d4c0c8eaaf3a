"""Draws the README's plot from saved results of loss.py."""

import json
from pathlib import Path

import matplotlib.pyplot as plt
from harness import RESULTS

BARS = {
    "eager_ms": ("eager PyTorch", "#b8b8b8"),
    "compiled_ms": ("torch.compile", "#7a7a7a"),
    "ours_ms": ("reject_ops", "#1f6fb4"),
}

saved = json.loads((RESULTS / "loss.json").read_text())
rows = [row for row in saved["rows"] if (row["phi"], row["dtype"]) == ("ce", "float32")]
figure, ax = plt.subplots(figsize=(8.5, 3.4), layout="constrained")
for index, (key, (label, colour)) in enumerate(BARS.items()):
    speeds = [row["speedup"] * row["ours_ms"] / row[key] for row in rows]
    places = [i + 0.27 * (index - 1) for i in range(len(rows))]
    bars = ax.bar(places, speeds, 0.27, label=label, color=colour)
    ax.bar_label(bars, fmt="%.1f", fontsize=8)
ax.set_xticks(range(len(rows)), [row["shape"].replace("x", " × ") for row in rows])
ax.set(xlabel="rows × logits", ylabel="speed, faster peer = 1")
ax.set_title(
    f"CE rejection loss, float32, forward + backward, {saved['environment']['threads']} CPU cores"
)
ax.spines[["top", "right"]].set_visible(False)
ax.legend(frameon=False)
figure.savefig(Path(__file__).parent.parent / "docs" / "images" / "speed.png", dpi=110)
