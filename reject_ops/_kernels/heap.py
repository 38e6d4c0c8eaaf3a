"""Keeps a loop over large temporaries from growing the process, on the CPU.

glibc cannot fit an aligned block into the hole that one of the same size left, once something small
lives beside that hole. A loop that keeps any result then takes new memory for every chunk.
"""

from .loading import modules


class Heap:
    def __init__(self, allowance: int) -> None:
        self.applies = "cpu" in modules
        self.allowance = allowance
        self.mark = modules["cpu"].resident_bytes() if self.applies else 0

    def trim(self) -> None:
        """Gives the holes back to the system, if the process has grown by the allowance."""
        if self.applies and modules["cpu"].resident_bytes() > self.mark + self.allowance:
            modules["cpu"].trim_heap()
            self.mark = modules["cpu"].resident_bytes()
