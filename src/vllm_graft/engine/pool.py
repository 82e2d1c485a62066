"""Bookkeeping for KV blocks and state slots: who holds each, what it contains, and what moves to the host and back."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vllm_graft.engine.plan import Moves

Ids = np.ndarray | list[int]


class Evicted(NamedTuple):
    key: bytes
    place: int
    last_used: int


class Pool:
    """Numbered places. One that nobody holds keeps its content, under a key, until the place is needed."""

    def __init__(self, size: int, strictly_by_age: bool = False) -> None:
        self.size = self.available = size
        self._strictly_by_age = strictly_by_age
        self.index: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._holders = np.zeros(size, dtype=np.int32)
        self._last_used = np.zeros(size, dtype=np.int64)  # 0 for a place without a key
        self.clock = 0

    def idle_among(self, ids: Ids) -> int:
        return int(np.count_nonzero(self._holders[ids] == 0))

    def hold(self, ids: Ids) -> None:
        self.available -= self.idle_among(ids)
        self._holders[ids] += 1

    def let_go(self, ids: Ids) -> None:
        """Undoes `hold`. It does not count as a use."""
        self._holders[ids] -= 1
        self.available += self.idle_among(ids)

    def release(self, ids: Ids) -> None:
        """After a use. The last of `ids` will be evicted first, since a prefix is worthless without its beginning."""
        self.let_go(ids)
        self.clock += len(ids)
        self._last_used[ids] = np.where(self._last_used[ids] > 0, self.clock - np.arange(len(ids)), 0)

    def name(self, place: int, key: bytes, last_used: int | None = None) -> None:
        """Records a place's content, by default as just used. It takes the key over from any older copy."""
        self.forget(key)
        self.clock += 1
        self.index[key], self._keys[place], self._last_used[place] = place, key, last_used or self.clock

    def forget(self, key: bytes) -> None:
        if (place := self.index.pop(key, None)) is not None:
            del self._keys[place]
            self._last_used[place] = 0

    def take(self, count: int, after: int | None = None) -> tuple[np.ndarray, list[Evicted]]:
        """Holds `count` places, neighbours if possible and best right `after` one. Also returns what was evicted."""
        assert count <= self.available
        ids = self._choose(count, after)
        named = ids[self._last_used[ids] > 0]
        evicted = [Evicted(self._keys[n], n, used) for n, used in zip(named.tolist(), self._last_used[named].tolist())]
        for each in evicted:
            self.forget(each.key)
        self.hold(ids)
        return ids, evicted

    def _choose(self, count: int, after: int | None) -> np.ndarray:
        following = np.arange(count) + (0 if after is None else after + 1)
        can_follow = after is not None and after + count < self.size and not self._holders[following].any()
        if not count or (can_follow and not self._last_used[following].any()):
            return following
        idle = np.flatnonzero(self._holders == 0)
        empty = idle[self._last_used[idle] == 0]
        if len(empty) >= count:
            return self._among_empty(empty, count)

        by_age = idle[np.argsort(self._last_used[idle], kind="stable")]
        if self._strictly_by_age:
            return np.sort(by_age[:count])
        # Neighbours are worth evicting out of turn, as long as they are, on average, among the older ones.
        turn = np.full(self.size, count * self.size)
        turn[by_age] = np.arange(len(idle)) * (self._last_used[by_age] > 0)
        totals = np.concatenate([[0], turn.cumsum()])
        costs, acceptable = totals[count:] - totals[:-count], count * (count - 1) * (1 / 2 + len(idle) / (4 * count))
        start = following[0] if can_follow and costs[following[0]] <= acceptable else costs.argmin()
        return np.arange(start, start + count) if costs[start] <= acceptable else np.sort(by_age[:count])

    def _among_empty(self, empty: np.ndarray, count: int) -> np.ndarray:
        starts = np.flatnonzero(np.diff(empty, prepend=-2) != 1)
        lengths = np.diff(starts, append=len(empty))
        start, spare = starts[lengths.argmax()], lengths.max() - count
        if spare < 0:
            return empty[:count]
        if empty[start] and self._holders[empty[start] - 1]:
            start += spare // 2  # leave the holder on the left room to grow
        return empty[start : start + count]


class Tiers:
    """A pool on the device whose evictions spill to a pool on the host. Moves are collected for the next step.

    The device evicts some content early, to hand out neighbours. That loses little, since content keeps its age on the
    host, which drops only the oldest.
    """

    def __init__(self, device_size: int, host_size: int) -> None:
        self.device, self.host = Pool(device_size), Pool(host_size, strictly_by_age=True)
        self.moves = Moves()
        self._pinned: list[tuple[Pool, Ids]] = []  # read or written by the moves
        self._promised: list[tuple[Pool, bytes]] = []  # named, but true only once the moves are made

    def __contains__(self, key: bytes) -> bool:
        return key in self.device.index or key in self.host.index

    def take(self, count: int, after: int | None = None) -> np.ndarray:
        ids, evicted = self.device.take(count, after)
        for key, _, last_used in (each for each in evicted if each.key in self.host.index):
            self.host.name(self.host.index[key], key, last_used)
        if new := [each for each in evicted if each.key not in self.host.index][: self.host.available]:
            targets, _ = self.host.take(len(new))
            self._pinned.append((self.host, targets))
            for (key, source, last_used), target in zip(new, targets.tolist()):
                self._promise(self.host, target, key, last_used)
                self.moves.spills.append((source, target))
        return ids

    def shortfall(self, keys: Sequence[bytes], count: int) -> int:
        """How many places are lacking for `acquire`. Negative if some would be left."""
        present = [self.device.index[key] for key in keys if key in self.device.index]
        return count - len(present) + self.device.idle_among(present) - self.device.available

    def acquire(self, keys: Sequence[bytes], count: int) -> np.ndarray:
        """Holds `count` places, of which the first have the content of `keys`, shared with whoever else holds it."""
        ids = np.full(count, -1)
        ids[: len(keys)] = [self.device.index.get(key, -1) for key in keys]
        missing = np.flatnonzero(ids < 0)
        on_host = missing[missing < len(keys)].tolist()
        sources = [self.host.index[keys[n]] for n in on_host]
        self.device.hold(ids[ids >= 0])
        self._pin(self.host, sources)
        ids[missing] = self.take(len(missing), int(ids[missing[0] - 1]) if missing[0] else None)
        for n, source in zip(on_host, sources):
            self._promise(self.device, int(ids[n]), keys[n])
            self.moves.loads.append((source, int(ids[n])))
        return ids

    def private_copy(self, key: bytes | None) -> int:
        """Holds one place that starts with the content of `key`, or with zeros."""
        if key is None:
            self.moves.resets.append(place := int(self.take(1)[0]))
        elif (source := self.device.index.get(key)) is None:
            self._pin(self.host, [source := self.host.index[key]])
            self.host.name(source, key, self.device.clock)
            self.moves.loads.append((source, place := int(self.take(1)[0])))
        elif self.device.available > self.device.idle_among([source]):
            self._pin(self.device, [source])
            self.device.name(source, key)
            self.moves.copies.append((source, place := int(self.take(1)[0])))
        else:  # the only place left is the one that has the content
            place = int(self.take(1)[0])
        return place

    def settle(self, moved: bool) -> None:
        """Ends a step. If it failed, nobody knows which of its moves were made."""
        if not moved:
            for pool, key in self._promised:
                pool.forget(key)
        for pool, ids in self._pinned:
            pool.let_go(ids)
        self.moves, self._pinned, self._promised = Moves(clears=[] if moved else self.moves.clears), [], []

    def _pin(self, pool: Pool, ids: list[int]) -> None:
        if ids:
            pool.hold(ids)
            self._pinned.append((pool, ids))

    def _promise(self, pool: Pool, place: int, key: bytes, last_used: int | None = None) -> None:
        pool.name(place, key, last_used)
        self._promised.append((pool, key))
