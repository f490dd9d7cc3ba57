"""ASHA's verdict on a trial. It goes by the trial's number, so a resumed sweep can tell it what came before."""

from types import SimpleNamespace

from wellcar.tuning.ledger import Trial

# About one trial in three goes on at each rung: after 1, 3, 9... times grace_epochs.
_REDUCTION = 3
_MOST_EPOCHS = 10**9


class Halving:
    def __init__(self, grace_epochs: int) -> None:
        from ray.tune.schedulers import ASHAScheduler

        self._asha = ASHAScheduler("epoch", "cost", "min", _MOST_EPOCHS, grace_epochs, _REDUCTION)
        self._judged: dict[int, int] = {}

    def goes_on(self, trial: Trial) -> bool:
        """Take in the trial's epochs that are new. It is judged by its best so far, as that is what it would save."""
        known, verdict = SimpleNamespace(trial_id=trial.number), self._asha.CONTINUE
        if trial.number not in self._judged:
            self._asha.on_trial_add(None, known)
        last = self._judged.setdefault(trial.number, 0)
        for epoch in (epoch for epoch, _ in trial.curve if epoch > last):
            verdict = self._asha.on_trial_result(None, known, {"epoch": epoch, "cost": trial.cost(epoch)})
            self._judged[trial.number] = epoch
        return bool(verdict == self._asha.CONTINUE)
