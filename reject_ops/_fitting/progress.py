"""A progress bar that appears only once a step has run for a while."""

from typing import Any

_DELAY = 2.0  # seconds


def progress(description: str, rows: int | None = None) -> Any:
    from tqdm import tqdm

    unit = " rows" if rows else " trials"
    return tqdm(desc=description, total=rows, unit=unit, delay=_DELAY, leave=False)
