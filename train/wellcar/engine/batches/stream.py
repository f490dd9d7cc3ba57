"""What all batches have in common that are read in order, with no index and no known number."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from wellcar.base.errors import UserError
from wellcar.engine.batches.dataset import DatasetBatches, MicroBatch, RankBatch
from wellcar.engine.batches.lockstep import in_step, stop_together
from wellcar.engine.batches.transfer import Transfer
from wellcar.engine.distributed.world import World
from wellcar.engine.stop import Stopped
from wellcar.settings.schema import Settings


class Loaded(NamedTuple):
    """This rank's part of a batch, on the CPU. Only the last may have no micro-batch."""

    micro_batches: list[MicroBatch]
    place: Any
    """Where the stream stands after it, in the form that `read` is given."""
    again: Callable[[], list[MicroBatch]] | None = None
    """Loads it anew, in micro-batches of the size that holds by then."""
    tokens: int = 0


def share_of(batch_size: int, rank: int, ranks: int, position: int) -> int:
    """How many samples a rank gives to a batch. The odd ones go round, so that equal streams end together."""
    each, odd = divmod(batch_size, ranks)
    return each + ((rank - position * odd) % ranks < odd)


class StreamBatches(ABC):
    steps: int | None = None
    batch_size: int | None
    samples: int | None = None

    def __init__(self, name: str, collate: Callable[[list[Any]], Any], settings: Settings, world: World) -> None:
        if settings.batch_size < world.size:
            raise UserError(
                f"Each of the {world.size} processes reads its own part of the {name} stream, so batch_size must be "
                f"at least {world.size}, not {settings.batch_size}."
            )
        self.name, self.collate, self.settings, self.world = name, collate, settings, world
        self.epoch = self.position = 0
        self.batch_size = settings.batch_size
        self.largest = -(-settings.batch_size // world.size)
        self.micro_batch_size = min(settings.micro_batch_size or self.largest, self.largest)
        self.most_batches: int | None = None
        """Ends each pass early, for a dry run."""
        self.pulse: Callable[[], object] = bool
        """Shows that the job is alive, during a long search for its place."""
        self.stopping: Callable[[], bool] = bool
        """Whether this rank has been asked to stop."""
        self._places: dict[int, Any] = {}
        self._transfer = Transfer(world.device, settings.prefetch)
        self._source: Iterator[Loaded] = iter(())
        self._last: tuple[Loaded | None, RankBatch] | None = None
        self._retry = False

    @property
    def place(self) -> Any:
        """Where the stream stands after the `position` batches that are done, or None at the start of an epoch.

        A stop can come after a batch has been handed out, and before it is trained on.
        """
        return self._places.get(self.position)

    @place.setter
    def place(self, place: Any) -> None:
        self._places = {self.position: place}

    @abstractmethod
    def read(self, place: Any) -> Iterator[Loaded]:
        """This rank's batches of this epoch, from the one at `position`. Every rank calls it at the same point."""

    @abstractmethod
    def first_samples(self, count: int) -> list[Any]:
        """Up to `count` samples, the same on every rank, to measure memory with. Every rank must call this."""

    def first_batches(self) -> DatasetBatches | None:
        """A stand-in with an index, for trying the model. Every rank must call this."""
        if not (samples := self.first_samples(self.largest)):
            return None
        whole_batch = [samples[index % len(samples)] for index in range(self.settings.batch_size)]
        return DatasetBatches(self.name, whole_batch, self.collate, self.settings, self.world)

    def why_empty(self) -> str:
        return "Check the channel's files and how the task reads them."

    def share_at(self, position: int) -> int:
        return share_of(self.settings.batch_size, self.world.rank, self.world.size, position)

    def __iter__(self) -> Iterator[RankBatch]:
        retry, self._retry = self._retry, False
        done = self.position
        if retry and self._last:
            # The other ranks have agreed on this batch already, and wait for its gradients.
            loaded, share = self._last
            yield self._transfer(share._replace(micro_batches=self._fitted(loaded)))
            done += 1
        else:
            self._source = self.read(self.place if self.position else None)
        while done != self.most_batches:
            try:
                loaded = next(self._source, None)
            except Stopped:
                stop_together(self.world)
            agreed = in_step(self.world, self._fitted(loaded), self.micro_batch_size, loaded.tokens if loaded else 0)
            if agreed is None:
                break
            before = self._places.get(done)
            self._places = {done: before, done + 1: loaded.place if loaded else before}
            self._last = loaded, agreed
            yield self._transfer(agreed)
            done += 1
        self._source, self._last = iter(()), None
        if not done:
            when = f" in epoch {self.epoch + 1}" if self.epoch else ""
            raise UserError(f"The {self.name} set has no samples{when}. {self.why_empty()}")

    def next_epoch(self) -> None:
        self.epoch, self.position, self.place = self.epoch + 1, 0, None

    def shrink(self) -> int | None:
        loaded = self._last and self._last[0]
        if self.micro_batch_size == 1 or not (loaded and loaded.micro_batches and loaded.again):
            return None
        self.micro_batch_size, self._retry = -(-self.micro_batch_size // 2), True
        return self.micro_batch_size

    def state_dict(self) -> dict[str, Any]:
        """A subclass adds its place."""
        split = self.micro_batch_size if self.micro_batch_size < self.largest else None
        return {"epoch": self.epoch, "position": self.position, "micro_batch_size": split}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch, self.position, self.place = state["epoch"], state["position"], None
        self._source, self._last, self._retry = iter(()), None, False
        self.micro_batch_size = min(self.micro_batch_size, state["micro_batch_size"] or self.micro_batch_size)

    def _fitted(self, loaded: Loaded | None) -> list[MicroBatch]:
        """Workers load ahead, so some batches were split before the size last shrank."""
        if not loaded:
            return []
        too_large = any(micro_batch.size > self.micro_batch_size for micro_batch in loaded.micro_batches)
        return loaded.again() if too_large and loaded.again else loaded.micro_batches
