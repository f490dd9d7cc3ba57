"""Streams on one rank."""

import itertools
import random
import threading
from collections import deque

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_collate, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from support.passes import ids, open_stream, saved, take
from support.streams import Numbers, Rows, Stateful, TorchNumbers
from wellcar import UserError
from wellcar.engine.batches.overlap import digest, find_overlap
from wellcar.engine.batches.plain import from_plain, to_plain
from wellcar.engine.stop import Stopped

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class CountsItsEpochs(Stateful):
    """Its state after the last sample does not lead to the next epoch, and it has no use for set_epoch."""

    resume_at = 0

    def set_epoch(self, epoch):
        pass

    def __iter__(self):
        self.done, self.resume_at = self.resume_at, 0
        for number in self.order()[self.done :]:
            self.done += 1
            yield self.sample(number)
        self.epoch += 1

    def state_dict(self):
        return {"epoch": self.epoch, "done": self.done}

    def load_state_dict(self, state):
        self.epoch, self.resume_at = state["epoch"], state["done"]


class OwnGenerator(Numbers):
    def __init__(self):
        super().__init__()
        self.generator = random.Random(5)

    def order(self):
        return self.generator.sample(range(self.count), self.count)


class GlobalShuffle(Stateful):
    def order(self):
        return torch.randperm(self.count).tolist()


class OneBehind(Stateful):
    def __iter__(self):
        for number in self.order()[self.done :]:
            yield self.sample(number)
            self.done += 1
        self.done = 0


class OddState(Stateful):
    def state_dict(self):
        return {"generator": random.Random(0)}


class Quiet(TorchNumbers):
    def sample(self, number):
        return {"id": number, "noise": 0.0}


class Unseeded(Stateful):
    def sample(self, number):
        return super().sample(number) | {"noise": random.SystemRandom().random()}


def generator():
    for number in torch.randperm(23).tolist():
        yield {"id": number, "noise": torch.rand(())}


def hugging_face(buffer=0):
    from datasets import Dataset

    stream = Dataset.from_dict({"id": range(23), "noise": [0.5] * 23}).to_iterable_dataset(num_shards=4)
    return stream.shuffle(seed=1, buffer_size=buffer) if buffer else stream


REPLAYS, INEXACT, EARLIER = "To find its place", "does not lead back to the same samples", "its earlier epochs"
STREAMS = {
    "a plain class": (Numbers, 0, [REPLAYS]),
    "a generator": (generator, 0, [REPLAYS]),
    "a state": (Stateful, 0, []),
    "its own count of epochs": (CountsItsEpochs, 0, []),
    "its own generator": (OwnGenerator, 0, [REPLAYS, EARLIER]),
    "an order that its state lacks": (GlobalShuffle, 0, [INEXACT]),
    "a state that is one behind": (OneBehind, 0, [INEXACT]),
    "a state that cannot be saved": (OddState, 0, []),
    "workers that each read all": (Stateful, 2, []),
    "workers with parts": (lambda: Stateful(by=["worker"]), 2, []),
    "workers with parts and no state": (lambda: TorchNumbers(by=["worker"]), 2, [REPLAYS]),
    "Hugging Face": (hugging_face, 0, []),
    "Hugging Face in workers": (hugging_face, 3, []),
    "Hugging Face's shuffle": (lambda: hugging_face(buffer=6), 0, [INEXACT]),
    "a loader": (lambda: DataLoader(Rows(), 4, shuffle=True), 0, [REPLAYS]),
    "a loader with workers": (lambda: DataLoader(Stateful(by=["worker"]), 4, num_workers=2), 0, [REPLAYS]),
    "torchdata": (lambda: StatefulDataLoader(Rows(), 4, shuffle=True), 0, []),
    "torchdata on a stream": (lambda: StatefulDataLoader(Stateful(), 4), 0, []),
}


@pytest.mark.parametrize("kind", STREAMS)
def test_each_sample_comes_once_an_epoch_and_a_resume_at_any_step_is_exact(kind, capfd):
    (make, workers, said), states = STREAMS[kind], []
    whole = take(open_stream(make, workers=workers), 2, states)
    assert sorted(ids(whole, 0)) == sorted(ids(whole, 1)) == list(range(23))
    assert ids(whole, 0) != ids(whole, 1) or make is hugging_face
    assert max(map(len, whole)) == 4
    for done, state in states[2::4] if "workers" in kind else states:
        assert take(open_stream(make, state=state, workers=workers), 2) == whole[done:], state["position"]
    log = capfd.readouterr().err
    assert [note for note in (REPLAYS, INEXACT, EARLIER) if note in log] == said
    assert "gives other samples" not in log
    assert ("a checkpoint cannot hold a Random" in log) == (make is OddState)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_state_spares_a_resume_the_samples_that_are_done(workers):
    reads = {}
    for kind in (Stateful, TorchNumbers):
        states = []
        take(open_stream(lambda: kind(1000, ["worker"]), batch_size=50, workers=workers), states=states)  # noqa: B023
        dataset = kind(1000, ["worker"])
        resumed = open_stream(lambda: dataset, state=states[17][1], batch_size=50, workers=workers)  # noqa: B023
        assert len(ids(take(resumed))) == 100
        reads[kind] = int(dataset.reads.sum())
    # Each reader takes its last batch again, and workers are first tried on one batch.
    assert reads == ({Stateful: 300, TorchNumbers: 1100} if workers else {Stateful: 150, TorchNumbers: 1000})


def test_a_stream_has_random_numbers_of_its_own():
    before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    list(open_stream(Numbers))
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1] == random.getstate() and (before[2] == np.random.get_state()[1]).all()

    def noise(**settings):
        return [row[2] for step in take(open_stream(Numbers, **settings), 2) for row in step]

    assert noise() == noise(batch_size=7, micro_batch_size=2) == noise(workers=2) != noise(seed=1)
    assert len(set(noise())) == 46
    parts = take(open_stream(lambda: Numbers(by=["worker"]), workers=2))
    assert len({row[2] for step in parts for row in step}) == 23


@pytest.mark.parametrize(("by", "before", "after"), [((), 0, 2), ((), 3, 0), (["worker"], 2, 3), (["worker"], 0, 2)])
def test_a_resume_with_other_workers_ends_its_epoch_exactly(by, before, after):
    states = []
    whole = take(open_stream(lambda: Stateful(by=by), workers=before), states=states)
    rest = take(open_stream(lambda: Stateful(by=by), state=states[2][1], workers=after), 2)
    assert rest[: len(whole) - 3] == whole[3:]
    assert sorted(ids(rest, 1)) == list(range(23))


@pytest.mark.parametrize("make", [Stateful, OwnGenerator, hugging_face, lambda: (row for row in Numbers())])
def test_a_rewind_goes_back_in_the_same_process(make):
    batches, states = open_stream(make), []
    states.append((0, saved(batches)))
    whole = take(batches, states=states)
    for done, state in states[4], states[0], states[1]:
        batches.load_state_dict(state)
        next(iter(batches))
        batches.load_state_dict(state)
        assert take(batches) == whole[done:]


def test_a_batch_that_was_loaded_but_not_trained_on_comes_again():
    whole, batches = take(open_stream(Stateful)), open_stream(Stateful)
    for _ in itertools.islice(batches, 3):
        state = saved(batches)
        batches.position += 1
    assert take(open_stream(Stateful, state=state)) == whole[2:]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_batch_that_does_not_fit_is_taken_again_in_pieces(workers):
    whole = take(open_stream(lambda: Stateful(by=["worker"]), workers=workers))
    batches = open_stream(lambda: Stateful(by=["worker"]), workers=workers)
    for _ in itertools.islice(batches, 4):
        batches.position += 1
    batches.position -= 1
    assert batches.shrink() == 2
    assert [part.size for part in next(iter(batches)).micro_batches] == [2, 2]
    assert batches.shrink() == 1
    assert take(batches) == whole[3:]


def test_collate_may_pop_a_field_of_a_batch_that_is_taken_again():
    batches = open_stream(Numbers, collate=lambda rows: torch.tensor([row.pop("id") for row in rows]))
    (whole,) = next(iter(batches)).micro_batches
    batches.shrink()
    assert torch.cat([part.batch for part in next(iter(batches)).micro_batches]).tolist() == whole.batch.tolist()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_replay_shows_life_and_heeds_a_stop(workers):
    class Endless:
        def __iter__(self):
            return ({"id": number, "noise": 0.0} for number in itertools.count())

    batches = open_stream(Endless, workers=workers)
    next(iter(batches))
    batches.position = 1
    state = saved(batches)
    split, ((epoch, _, *rest),), turn = state["stream"]
    state["stream"] = split, ((epoch, 10**15, *rest),), turn
    resumed, pulses = open_stream(Endless, state=state, workers=workers), itertools.count(1)
    resumed.stopping = lambda: next(pulses) == 4
    with pytest.raises(Stopped):
        next(iter(resumed))
    assert saved(resumed)["stream"][1][0][1] == 10**15


def test_a_stream_that_is_not_seeded_is_read_again_only_once_and_with_a_warning(capfd):
    states = []
    whole = take(open_stream(Unseeded), 2, states)
    done, state = states[9]
    assert ids(take(open_stream(Unseeded, state=state), 2), 1) == ids(whole[done:], 1)
    log = capfd.readouterr().err
    assert "gives other samples than before" in log and INEXACT not in log


def test_an_iterator_that_the_task_does_not_make_anew_gives_one_epoch(capfd):
    rows = iter(Numbers())
    batches = open_stream(lambda: rows, workers=2)
    assert sorted(ids(take(batches))) == list(range(23))
    assert "workers has no effect" in capfd.readouterr().err
    with pytest.raises(UserError, match=r"no samples in epoch 2\. It can be read only once.*set epochs to 1"):
        take(batches, 2)


def test_bad_streams_are_refused_by_name():
    class ShuffledByWorker(TorchNumbers):
        def order(self):
            return random.Random(get_worker_info().seed).sample(range(self.count), self.count)

        def sample(self, number):
            return number

    class Misdeclared(Numbers):
        wellcar_split_by = "rank"

    for make, workers, message in [
        (lambda: Numbers(0), 0, "The train set has no samples. Check"),
        (lambda: Numbers(0), 2, "The train set has no samples. Check"),
        (lambda: ShuffledByWorker(40), 2, "samples came to more than one"),
        (lambda: DataLoader(Quiet(), 4, num_workers=2), 0, "each give the same samples"),
        (Misdeclared, 2, "wellcar_split_by must be"),
        (object, 0, "It needs __len__ and __getitem__, or __iter__"),
    ]:
        with pytest.raises(UserError, match=message):
            list(open_stream(make, workers=workers))


def test_one_stream_that_each_worker_changes_in_its_own_way_is_warned_of(capfd):
    next(iter(open_stream(lambda: Numbers(by=["worker"]), workers=2)))
    assert "Warning" not in capfd.readouterr().err
    next(iter(open_stream(Unseeded, workers=2)))
    assert "differ by worker, but their field 'id' does not" in capfd.readouterr().err


def test_samples_that_cannot_be_compared_need_the_split_declared():
    class Locked(Numbers):
        def sample(self, number):
            return super().sample(number), threading.Lock()

    def read(**options):
        return take(open_stream(Locked, collate=lambda rows: default_collate([row[0] for row in rows]), **options))

    with pytest.raises(UserError, match=r"cannot be pickled.*wellcar_split_by"):
        read(workers=2)
    Locked.wellcar_split_by = ()
    assert read(workers=2) == read()


def test_duplicates_in_the_data_are_not_taken_for_a_bad_split():
    generator = random.Random(0)
    for kinds, count, readers in itertools.product([2, 10, 100, 1000, 10**5], [32, 4096], [2, 8]):
        drawn = [generator.choices(range(kinds), k=count) for _ in range(readers)]
        assert not find_overlap(drawn).shared, (kinds, count, readers)
    assert find_overlap([generator.sample(range(20_000), 4096) for _ in range(2)]).serious
    assert find_overlap([generator.sample(range(200_000), 4096) for _ in range(2)]) == (
        pytest.approx(84, abs=40),
        False,
    )
    assert not find_overlap([[1, 2, 3, 0], [0, 4, 5, 6]]).shared


def test_a_digest_follows_the_contents_alone():
    from PIL import Image

    class Box:
        def __init__(self, value):
            self.value = value

    def samples(value):
        view = torch.full((4, 3), value, dtype=torch.bfloat16)[1]
        column = torch.full((1, 3), value)[:, 0]
        image = Image.new("L", (2, 2), value)
        return [
            view,
            column,
            (value, torch.float32, int),
            Box(view.clone()),
            np.full(3, value),
            {"a": [value, 1.5]},
            {str(value), "b"},
            image,
            deque([value]),
        ]

    assert list(map(digest, samples(1))) == list(map(digest, samples(1)))
    assert all(None is not digest(one) != digest(two) for one, two in zip(samples(1), samples(2), strict=True))


def test_a_state_comes_back_with_its_types():
    state = {
        "bits": np.random.default_rng(0).bit_generator.state,
        3: (np.float32(0.1), np.arange(6, dtype=np.uint16).reshape(2, 3), b"\0\xff", {1, 2}, deque([1], 5), None),
        "tensors": [torch.tensor(2.5, dtype=torch.bfloat16), torch.zeros(0, 2), torch.Generator().get_state()],
    }
    assert repr(from_plain(to_plain(state))) == repr(state)
