"""A metric's history in bounded memory."""

from dataclasses import dataclass, field

_MOST_BUCKETS = 400


@dataclass
class Bucket:
    count: int
    step: float
    mean: float
    low: float
    high: float

    def absorb(self, other: "Bucket") -> "Bucket":
        self.count += other.count
        share = other.count / self.count
        self.step += (other.step - self.step) * share
        self.mean = self.mean * (1 - share) + other.mean * share
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        return self


@dataclass
class Series:
    """Neighbouring points are merged as the run grows. Their range is kept, so that a spike stays visible."""

    scope: str
    buckets: list[Bucket] = field(default_factory=list)
    last: float = 0.0
    _width: int = 1

    def add(self, step: int, value: float) -> None:
        self.last, point = value, Bucket(1, step, value, value, value)
        if self.buckets and self.buckets[-1].count < self._width:
            self.buckets[-1].absorb(point)
            return
        if len(self.buckets) == _MOST_BUCKETS:
            self.buckets = [one.absorb(next) for one, next in zip(self.buckets[::2], self.buckets[1::2], strict=True)]
            self._width *= 2
        self.buckets.append(point)
