"""Reads a few tensors from a saved model or adapter, on disk or on the Hub."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file
from transformers.utils.peft_utils import ADAPTER_SAFE_WEIGHTS_NAME

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")


class Folder:
    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        self.name = name
        self.options = {key: options[key] for key in _HUB_OPTIONS if key in options}
        self.variant = options.get("variant")

    def file(self, name: str) -> str | None:
        return cached_file(
            self.name, name, _raise_exceptions_for_missing_entries=False, **self.options
        )

    def _weights(self, name: str) -> str | None:
        stem, _, suffix = name.rpartition(".")
        return self.file(f"{stem}.{self.variant}.{suffix}" if self.variant else name)

    def tensors(self, wanted: Callable[[str], bool], is_adapter: bool) -> dict[str, Tensor]:
        """Those whose keys are wanted."""
        files = [self._weights(ADAPTER_SAFE_WEIGHTS_NAME if is_adapter else SAFE_WEIGHTS_NAME)]
        if not files[0] and (index := self._weights(SAFE_WEIGHTS_INDEX_NAME)):
            shards = json.loads(Path(index).read_text("utf-8"))["weight_map"]
            files = [self.file(name) for name in {v for k, v in shards.items() if wanted(k)}]
        found: dict[str, Tensor] = {}
        for file in filter(None, files):
            with safe_open(file, "pt") as tensors:
                found |= {key: tensors.get_tensor(key) for key in filter(wanted, tensors.keys())}
        return found
