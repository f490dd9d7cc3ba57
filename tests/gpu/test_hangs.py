"""CUDA waits by spinning, so a collective that hangs looks like work."""

import pytest

from support.gpus import events

# A job that fails to notice would spin for good.
pytestmark = pytest.mark.timeout(180)


@pytest.mark.parametrize(("collective", "place"), [(1, "connecting the gpus"), (2, "placing the model")])
def test_a_collective_that_spins_ends_the_job_with_nccls_warnings(on_gpus, collective, place):
    run = on_gpus(2, expect=1, env={"PRETEND_NCCL_HANG": collective}, stall_timeout=4)
    cause = run.failure.splitlines()[0]
    assert cause.startswith(f"No progress for 4 s. Rank 0 is at step 0 ({place}).")
    assert "NCCL warned: Rank 1 cannot reach its peer" in cause
    assert "NCCL WARN Rank 0 cannot reach its peer" in run.failure
    assert [group["timeout"] for group in events(run.log, "nccl")] == [604, 604]


def test_so_does_one_that_gathers_sharded_weights_for_the_first_step_or_a_checkpoint(on_gpus):
    job = {"strategy": "fsdp", "micro_batch_size": 8, "max_steps": 1, "blocks": 2}
    sound = [event for event in events(on_gpus(2, "sound", **job).log, "collective") if event["rank"] == 0]
    # The first backward pass is the probe's.
    first = 1 + [event["passes"] for event in sound].index(1)
    for collective, place in ((first, "step 0 (first step)"), (len(sound), "step 1 (saving)")):
        run = on_gpus(2, f"hung-{collective}", expect=1, env={"PRETEND_NCCL_HANG": collective}, stall_timeout=4, **job)
        assert run.failure.startswith(f"No progress for 4 s. Rank 0 is at {place}.")


def test_a_first_step_that_spins_is_a_hang_but_one_that_compiles_is_not(on_gpus):
    on_gpus(0, "busy", env={"BUSY_SECONDS": "7"}, habit="compile", stall_timeout=4)
    failure = on_gpus(0, expect=1, habit="spin", stall_timeout=4).failure
    assert failure.startswith("No progress for 4 s. The training process is at step 0 (first step).")
