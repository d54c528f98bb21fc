"""A dictionary of bounded size, so that a watch of any length needs the same memory."""

from typing import Dict, Generic, Optional, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Recent(Generic[K, V]):
    """Keeps at least the last `size` entries that were set or read, and at most twice as many."""

    def __init__(self, size: int = 4096) -> None:
        self._size = size
        self._new: Dict[K, V] = {}
        self._old: Dict[K, V] = {}

    def set(self, key: K, value: V) -> None:
        if len(self._new) >= self._size:
            self._old, self._new = self._new, {}
        self._new[key] = value

    def get(self, key: K) -> Optional[V]:
        if key in self._old and key not in self._new:
            self.set(key, self._old[key])
        return self._new.get(key)

    def pop(self, key: K) -> Optional[V]:
        return self._new.pop(key, self._old.pop(key, None))
