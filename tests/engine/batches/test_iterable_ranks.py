"""Streams on several ranks."""

import itertools
import random

import pytest
import torch
from torch.utils.data import DataLoader

from support.jobs import ROOT, assert_same_weights, metric_lines, wellcar
from support.passes import ids, on_ranks, open_stream, take
from support.streams import Numbers, Rows, Stateful, rank_and_ranks
from wellcar import UserError

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

COUNT = 41
TASK = f"{ROOT}/tests/support/streams.py:Streamed"


def split_by_node():
    from datasets import Dataset
    from datasets.distributed import split_dataset_by_node

    stream = Dataset.from_dict({"id": range(COUNT), "noise": [0.5] * COUNT}).to_iterable_dataset(num_shards=6)
    return split_dataset_by_node(stream, *rank_and_ranks())


class SharedShuffle(Numbers):
    """Its split is sound only if all ranks have the same random numbers."""

    def order(self):
        rank, ranks = rank_and_ranks()
        return torch.randperm(self.count).tolist()[rank::ranks]


STREAMS = {
    "the same everywhere": (lambda: Stateful(COUNT), 0),
    "by worker": (lambda: Stateful(COUNT, ["worker"]), 2),
    "by rank": (lambda: Stateful(COUNT, ["rank"]), 0),
    "by rank, with workers": (lambda: Stateful(COUNT, ["rank"]), 2),
    "by both": (lambda: Stateful(COUNT, ["rank", "worker"]), 2),
    "rank 0 is empty": (lambda: Numbers(COUNT, ["rank"], empty_rank=0), 0),
    "a shared shuffle": (lambda: SharedShuffle(COUNT), 0),
    "Hugging Face": (split_by_node, 0),
    "a loader": (lambda: DataLoader(Rows(COUNT), 2, shuffle=True), 0),
}


class Plain:
    def __init__(self, numbers):
        self.numbers = numbers

    def __iter__(self):
        return ({"id": number, "noise": 0.0} for number in self.numbers)


REFUSED = {
    "a shuffle for each rank": lambda rank: Plain(random.Random(rank).sample(range(60), 60)),
    "the same, and longer than the first look": lambda rank: Plain(random.Random(rank).sample(range(900), 900)),
    "a loader's shuffle for each rank": lambda rank: DataLoader(
        [{"id": number} for number in range(60)], 8, shuffle=True, generator=torch.Generator().manual_seed(rank)
    ),
    "two of three alike": lambda rank: Plain(range(rank // 2, 100, 2)),
    "alike only at first": lambda rank: Plain([*range(40), 50 + rank]),
}


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    """By the kind of stream, what each of three ranks found."""
    import datasets  # noqa: F401 (Once, and not in each rank.)

    def body(world):
        found = {}
        for kind, (make, workers) in STREAMS.items():
            options, states = {"world": world, "workers": workers, "batch_size": 7, "micro_batch_size": 2}, []
            whole = take(open_stream(make, **options), 2, states)
            chosen = states[4:5] if workers else states[4::4]
            rests = [(done, take(open_stream(make, state=state, **options), 2)) for done, state in chosen]
            shares = open_stream(make, name="validation", **options)
            sizes = [(share.samples, [part.size for part in share.micro_batches]) for share in shares]
            found[kind] = {"whole": whole, "rests": rests, "states": states, "sizes": sizes}
        for kind, make in REFUSED.items():
            with pytest.raises(UserError) as error:
                list(open_stream(lambda: make(world.rank), world, batch_size=30))  # noqa: B023
            found[kind] = str(error.value)
        return found

    ranks = on_ranks(3, tmp_path_factory.mktemp("three"), body)
    return {kind: [rank[kind] for rank in ranks] for kind in ranks[0]}


@pytest.mark.parametrize("kind", STREAMS)
def test_ranks_share_each_sample_once_and_resume_exactly(three, kind):
    ranks = three[kind]
    for epoch in (0, 1):
        assert sorted(number for rank in ranks for number in ids(rank["whole"], epoch)) == list(range(COUNT))
    for rank in ranks:
        assert rank["rests"] and all(rest == rank["whole"][done:] for done, rest in rank["rests"])
    for step in zip(*(rank["sizes"] for rank in ranks), strict=True):
        assert {samples for samples, _ in step} == {sum(sum(sizes) for _, sizes in step)}
        assert len({len(sizes) for _, sizes in step}) == 1
    assert ranks[0]["sizes"][0][0] == {"a loader": 6, "rank 0 is empty": 4}.get(kind, 7)


@pytest.mark.parametrize("kind", REFUSED)
def test_a_stream_that_is_neither_alike_nor_split_is_refused(three, kind):
    for message in three[kind]:
        assert ("but now it differs" if kind == "alike only at first" else "came to more than one") in message


@pytest.mark.parametrize("kind", ["the same everywhere", "by worker"])
def test_a_stream_that_every_rank_reads_goes_on_exactly_on_fewer(three, kind):
    make, workers = STREAMS[kind]
    done, state = three[kind][0]["states"][2]
    together = [list(itertools.chain(*step)) for step in zip(*(rank["whole"] for rank in three[kind]), strict=True)]
    assert take(open_stream(make, state=state, workers=workers, batch_size=7), 2) == together[done:]


def test_a_stream_that_splits_itself_starts_its_epoch_again_on_fewer_ranks(three, capfd):
    _, state = three["by rank"][0]["states"][2]
    assert sorted(ids(take(open_stream(STREAMS["by rank"][0], state=state)))) == list(range(COUNT))
    assert "holds for 3 ranks, not 1. So that no sample is lost, epoch 1 starts again" in capfd.readouterr().err


def test_one_ranks_checkpoint_goes_on_on_two(tmp_path):
    makes, states = [lambda: Stateful(COUNT), lambda: Stateful(COUNT, ["rank"])], []
    whole = take(open_stream(makes[0]), states=states)
    ranks = on_ranks(2, tmp_path, lambda world: [ids(take(open_stream(one, world, states[2][1]))) for one in makes])
    alike, split = (sorted(first + second) for first, second in zip(*ranks, strict=True))
    assert alike == sorted(ids(whole[3:]))
    assert split == list(range(COUNT))


@pytest.mark.parametrize(
    "settings", [{"by": "rank"}, {"strategy": "fsdp", "empty_rank": 0, "by": "rank,worker", "workers": 2}], ids=str
)
def test_a_job_on_uneven_streams_ends_the_same_after_a_kill(tmp_path, settings):
    job = {"task": TASK, "processes": 2, "epochs": 2, "batch_size": 8, "micro_batch_size": 2, **settings}
    job |= {"trackers": "none", "checkpoint_every": 2, "restarts": 1}
    whole = wellcar("train", cwd=tmp_path, output_dir="whole", **job)
    killed = wellcar(
        "train", cwd=tmp_path, output_dir="killed", env={"KILL_AT": "15", "KILLED": str(tmp_path / "k")}, **job
    )
    assert "Resumed from the checkpoint at step 14" in killed.stderr and "read again" not in killed.stderr
    assert "The train stream differs by rank" in whole.stderr
    scores = metric_lines(whole.stdout)
    assert (scores["val_count"], scores["val_sum"]) == ([13, 13], [78, 78])
    assert_same_weights(tmp_path / "whole/model", tmp_path / "killed/model")
