"""Runs the built _cpu module on plain buffers: importing PyTorch under qemu takes too long."""

import array
import importlib.util
import math
import random
import sys

sys.path.insert(0, importlib.util.find_spec("reject_ops").submodule_search_locations[0])
_cpu = importlib.import_module("_cpu")
assert _cpu.instruction_sets()[0] == sys.argv[1], _cpu.instruction_sets()


def address(buffer):
    return buffer.buffer_info()[0]


random.seed(0)
for rows, width in [(37, 11), (3, 1001), (1, 40001)]:
    u = array.array("f", (random.gauss(0, 3) for _ in range(rows * width)))
    y = array.array("q", (random.randrange(width - 1) for _ in range(rows)))
    table, loss, divisor, gradient = (array.array("f", [0] * n) for n in (5 * rows, 1, 1, len(u)))
    one = (0, 0, 1.0)
    read = (
        (2, 0),
        (address(u), 0, (rows, width), (width, 1), 1, 1, one, 0.0, 0, one),
        (address(y), -100, 0),
        address(table),
    )
    objective = (0, width - 1, 0.0, (0, 0, 0.2), (0, 0, 0.0), 0, 0, 0, one)
    assert _cpu.forward(*read, rows, 0, objective, (address(loss), False, False, address(divisor)))
    _cpu.expand(*read, (address(gradient), (width, 1), one, one, 0))

    want_loss, want = 0.0, []
    for i, label in enumerate(y):
        row = u[i * width : (i + 1) * width]
        total = math.log(math.fsum(map(math.exp, row)))
        want_loss += 1.8 * total - row[label] - 0.8 * row[-1]
        want += [
            1.8 * math.exp(v - total) - (k == label) - 0.8 * (k == width - 1)
            for k, v in enumerate(row)
        ]
    assert math.isclose(loss[0], want_loss, rel_tol=1e-5)
    assert math.dist(gradient, want) <= 1e-5 * math.hypot(*want)
print(sys.argv[1], "is chosen and right")
