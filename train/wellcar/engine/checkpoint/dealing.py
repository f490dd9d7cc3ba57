"""Give each rank its part of saved tensors, however many ranks saved them. Every rank must make the same calls."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch

from wellcar.engine.checkpoint.shard import Shard, cut_into, map_leaves, rows_of
from wellcar.engine.distributed.world import World

_Leaf = torch.Tensor | Shard
_NONE = range(0)


class Source(Protocol):
    """Where the rows of Shards are."""

    holders: list[int]

    def read(self, shard: int, key: str, first_row: int, into: torch.Tensor) -> None: ...


class InMemory:
    """The Shards that the writing ranks have kept of `nest`."""

    def __init__(self, nest: Any, writers: int) -> None:
        self.holders = list(range(writers))
        self._rows: dict[str, torch.Tensor] = {}
        map_leaves(nest, lambda leaf: isinstance(leaf, Shard) and self._rows.update({leaf.key: leaf.rows}) is None)

    def read(self, shard: int, key: str, first_row: int, into: torch.Tensor) -> None:
        into.copy_(self._rows[key][first_row : first_row + len(into)])


class Dealer:
    """Nests are those of rank 0, which has their whole tensors too."""

    def __init__(self, world: World, source: Source | None) -> None:
        self._world, self._source = world, source

    def outline(self, nest: Any) -> Any:
        """On rank 0 the nest itself; on the others, the same with only the shapes of its tensors."""
        if self._world.size == 1:
            return nest
        seen: dict[int, _Leaf] = {}
        shapes = self._world.broadcast(map_leaves(nest, lambda leaf: seen.setdefault(id(leaf), _without_data(leaf))))
        return nest if self._world.is_main else shapes

    def deal(self, outline: Any, like: Any) -> Any:
        """For every rank. Tensors of `like`'s shape are sharded as it is."""
        return map_leaves(outline, lambda leaf: self._deal(leaf, like))

    def keep(self, outline: Mapping[str, Any], likes: Mapping[str, Any], key: Callable[[str], str]) -> dict[str, Any]:
        """As a Snapshot of the `likes` would hold them: Shards on the writing ranks, and all else on rank 0."""
        seen: dict[int, Any] = {}

        def keep(name: str, leaf: _Leaf) -> Any:
            if id(leaf) not in seen:
                seen[id(leaf)] = self._keep(leaf, likes.get(name), key(name))
            return seen[id(leaf)]

        return {name: map_leaves(item, lambda leaf, name=name: keep(name, leaf)) for name, item in outline.items()}  # type: ignore[misc]

    def whole(self, nest: Any) -> Any:
        """On rank 0."""
        return map_leaves(self.outline(nest), lambda leaf: self._keep(leaf, None, ""))

    def _deal(self, leaf: _Leaf, like: Any) -> torch.Tensor:
        world = self._world
        if not hasattr(like, "device_mesh") or like.shape != leaf.shape:
            return self._for_all(leaf)
        from torch.distributed.tensor import DTensor, distribute_tensor

        if not (ranks := cut_into(like)):
            return distribute_tensor(self._for_all(leaf), like.device_mesh, like.placements, src_data_rank=None)
        rows = self._rows(leaf, lambda rank: rows_of(len(like), rank % ranks, ranks)).to(world.device)
        return DTensor.from_local(rows, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())

    def _keep(self, leaf: _Leaf, like: Any, key: str) -> _Leaf | None:
        world, ranks = self._world, cut_into(like)
        if ranks > 1 and like.shape == leaf.shape:
            rows = self._rows(leaf, lambda rank: rows_of(len(like), rank, ranks) if rank < ranks else _NONE)
            return Shard(key, leaf.shape, rows) if world.rank < ranks else None
        if isinstance(leaf, Shard):
            leaf = self._rows(leaf, lambda rank: _NONE if rank else range(leaf.shape[0]))
        return leaf if world.is_main else None

    def _for_all(self, leaf: _Leaf) -> torch.Tensor:
        world = self._world
        if isinstance(leaf, Shard):
            rows = self._rows(leaf, lambda rank: _NONE if rank else range(leaf.shape[0]))
            leaf = rows if world.is_main else leaf.rows.new_empty(leaf.shape)
        return leaf if world.size == 1 else world.broadcast_tensor(leaf)

    def _rows(self, leaf: _Leaf, wanted: Callable[[int], range]) -> torch.Tensor:
        """Whoever holds some sends them to the ranks that want them. All go through the pairs in one order."""
        world, source, (length, *rest) = self._world, self._source, leaf.shape
        kind = leaf.rows.dtype if isinstance(leaf, Shard) else leaf.dtype
        holders = source.holders if source and isinstance(leaf, Shard) else [0]
        own = wanted(world.rank)
        result = torch.empty((len(own), *rest), dtype=kind)
        for shard, holder in enumerate(holders):
            held = rows_of(length, shard, len(holders))
            for rank in range(world.size) if holder == world.rank else [world.rank]:
                first, end = max(held.start, wanted(rank).start), min(held.stop, wanted(rank).stop)
                if first >= end:
                    continue
                is_own = rank == world.rank
                part = result[first - own.start : end - own.start] if is_own else result.new_empty((end - first, *rest))
                if holder != world.rank:
                    world.receive(part, holder)
                    continue
                if isinstance(leaf, Shard):
                    assert source
                    source.read(shard, leaf.key, first - held.start, part)
                else:
                    part.copy_(leaf[first:end])
                if not is_own:
                    world.send(part, rank)
        return result


def _without_data(leaf: _Leaf) -> _Leaf:
    return Shard(leaf.key, leaf.shape, leaf.rows.to("meta")) if isinstance(leaf, Shard) else leaf.to("meta")
