"""Own steps, closures and callbacks that change what is trained, on three ranks. One start runs them all."""

import os

import pytest
import torch

from support.gpus import run_ranks
from support.jobs import ROOT, assert_same_weights
from support.own_ranks import COMPARED, RESUMED


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own-ranks")
    on_the_cpu = os.pathsep.join([os.environ["PYTHONPATH"], str(ROOT / "tests")])
    run_ranks("from support.own_ranks import main; main()", folder, count=3, PYTHONPATH=on_the_cpu)
    return [torch.load(folder / f"rank-{rank}.pt") for rank in range(3)]


@pytest.mark.parametrize("name", COMPARED)
def test_all_ranks_end_with_what_one_process_trains(ranks, name):
    (weights, metrics), (expected, expected_metrics) = ranks[0]["together"][name], ranks[0]["alone"][name]
    torch.testing.assert_close(weights, expected, rtol=0, atol=2e-5)
    assert metrics == pytest.approx(expected_metrics, rel=1e-4)
    for other in ranks[1:]:
        assert_same_weights(other["together"][name][0], weights)


@pytest.mark.parametrize("name", RESUMED)
def test_they_resume_exactly(ranks, name):
    for rank in ranks:
        assert_same_weights(rank["resumed"][name][0], rank["whole"][name][0])
        assert rank["resumed"][name][1] == rank["whole"][name][1]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("inside", "Error: a.0.weight differs between the ranks at step 3"),
        ("in DDP", "Error: a.0.weight differs between the ranks at step 3"),
        ("stray pass", "Error: A backward pass outside the step, such as a callback's"),
        ("outside", "Warning: Stepping.generator is trained outside the model"),
        ("disagreeing", "Error: In train_step, one rank steps the optimizer a while another steps the optimizer b."),
        ("sharded", "Error: Two.train_step does not work with strategy fsdp"),
        ("sharded lbfgs", "Error: LBFGS does not work with strategy fsdp"),
    ],
)
def test_ranks_that_would_part_are_told_so(ranks, name, message):
    assert [rank["told"][name].count(message) for rank in ranks] == [1, 1, 1]


@pytest.mark.parametrize("name", ["probe", "rounding"])
def test_a_network_of_one_rank_and_another_rounding_raise_no_alarm(ranks, name):
    said = ranks[0]["told"][name]
    assert "Epoch 2/2" in said
    assert "Warning" not in said
