"""The store of a default group that was made from a gang."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist


class PrivateStore(dist.Store):
    """No other rank sees it, so it refuses to wait for a key, where a `HashStore` would hang."""

    def __init__(self) -> None:
        super().__init__()
        self._table = dist.HashStore()

    def emptied(self) -> "PrivateStore":
        self._table = dist.HashStore()
        return self

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        if not self.check(keys):
            raise RuntimeError(
                "the default group was made from a rallier gang, so its ranks share no store, "
                "which groups of other backends need: call torch.distributed.init_process_group "
                "before as_process_group, or name that backend in rallier.elastic.run"
            )

    def get(self, key: str) -> Any:
        self.wait([key])
        return self._table.get(key)

    def set(self, key: str, value: Any) -> None:
        self._table.set(key, value)

    def add(self, key: str, value: int) -> Any:
        return self._table.add(key, value)

    def check(self, keys: Sequence[str]) -> Any:
        return self._table.check(keys)

    def compare_set(self, key: str, expected: Any, desired: Any) -> Any:
        return self._table.compare_set(key, expected, desired)

    def delete_key(self, key: str) -> Any:
        return self._table.delete_key(key)

    def num_keys(self) -> Any:
        return self._table.num_keys()

    def clone(self) -> "PrivateStore":
        return self


# PyTorch keeps only the C++ half of a store alive.
PRIVATE_STORE = PrivateStore()
