"""Which settings a task's preparation may read, and so which trials can share it."""

import functools

import pytest

from support.media import prepared
from support.real_jobs import write_jobs
from wellcar import Settings, Task
from wellcar.tasks.catalogue import BUILT_IN
from wellcar.worker.trial import ONLY_FOR_TRAINING, settings_read


class Base(Task):
    class Settings(Settings):
        size: int = 1

        def doubled(self):
            return 2 * self.size

    def dataset(self, channel):
        return self.cut(channel)

    def cut(self, channel):
        return [self.settings.size]

    def model(self):
        return vars(self.settings)


class Inherits(Base):
    def cut(self, channel):
        return super().cut(channel) * self.settings.seed


class HandsOnSettings(Base):
    def prepare(self, train):
        return str(self.settings)


class HandsOnItself(Base):
    def prepare(self, train):
        return repr(self)


class CallsAMethodOfSettings(Base):
    def prepare(self, train):
        return self.settings.doubled()


class BuildsTheModel(Base):
    def prepare(self, train):
        return self.model()


class Hidden(Base):
    cut = functools.partialmethod(Base.cut)


def test_the_settings_that_the_preparation_names_are_found_through_its_calls():
    assert (settings_read(Base), settings_read(Inherits)) == ({"size"}, {"size", "seed"})


@pytest.mark.parametrize("kind", [HandsOnSettings, HandsOnItself, CallsAMethodOfSettings, BuildsTheModel, Hidden])
def test_in_doubt_it_may_read_any(kind):
    assert settings_read(kind) is None


def test_no_built_in_task_reads_a_setting_of_training_as_it_encodes_its_data(tmp_path, monkeypatch):
    jobs = write_jobs(tmp_path)
    monkeypatch.chdir(tmp_path)
    for name in BUILT_IN:
        values = {key: value for key, value in jobs[name][0].items() if key != "train"}
        task = prepared(name, tmp_path, {"train": tmp_path / jobs[name][0]["train"]}, **values)
        # These two are read for a message and for an early check. Neither leaves anything.
        for setting in ONLY_FOR_TRAINING - {"lora_rank", "class_weight"}:
            vars(task.settings).pop(setting, None)
        assert task.prepare(task.channels["train"]) == task.state
        assert len(task.datasets()["train"])
