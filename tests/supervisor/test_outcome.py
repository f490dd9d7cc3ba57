"""Causes that a whole job meets only by a race."""

import signal

import pytest
import torch

from wellcar.supervisor.outcome import explain


def send_and_die(queue):
    queue.put(torch.ones(3))
    signal.raise_signal(signal.SIGKILL)


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_data_worker_that_dies_with_a_batch_under_way_is_named_and_not_blamed_on_the_code():
    context = torch.multiprocessing.get_context("fork")
    queue = context.SimpleQueue()
    worker = context.Process(target=send_and_die, args=(queue,))
    worker.start()
    worker.join()
    with pytest.raises(OSError) as caught:
        queue.get()
    outcome = explain(caught.value)
    assert outcome.message.startswith("A DataLoader worker died")
    assert not outcome.raised


def test_a_lost_connection_of_the_users_own_is_blamed_on_the_code():
    with pytest.raises(OSError) as caught:
        raise ConnectionResetError("the feature store hung up")
    outcome = explain(caught.value)
    assert outcome.message.startswith("ConnectionResetError: the feature store hung up")
    assert outcome.raised
