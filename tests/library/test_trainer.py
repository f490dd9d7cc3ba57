import copy
import os
import signal
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, SubsetRandomSampler, TensorDataset

import wellcar
from support.jobs import assert_same_weights, free_port, metric_lines, read_json, weights
from support.toy import statuses
from wellcar.library.fingerprint import identify

X = torch.randn(50, 4, generator=torch.Generator().manual_seed(0))
Y = (X.sum(1) > 0).long()


class Noisy(Dataset):
    def __init__(self, noise=0.1):
        self.noise = noise

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index] + self.noise * torch.randn(4), Y[index]


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


LOADERS = {
    "tensors": lambda: DataLoader(TensorDataset(X, Y), 8, shuffle=True),
    "own generator": lambda: DataLoader(TensorDataset(X, Y), 8, True, generator=torch.Generator().manual_seed(1)),
    "augmented": lambda: DataLoader(Noisy(), 8, shuffle=True, drop_last=True),
    "workers": lambda: DataLoader(Noisy(), 8, shuffle=True, num_workers=2),
    "persistent workers": lambda: DataLoader(Noisy(0), 8, shuffle=True, num_workers=1, persistent_workers=True),
    "no length": lambda: DataLoader(Stream(), 8),
    "one batch": lambda: DataLoader(TensorDataset(X, Y), 64),
}


def parts(loader="tensors", seed=0, lr=0.05):
    torch.manual_seed(seed)
    network = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 2))
    return LOADERS[loader](), network, torch.optim.Adam(network.parameters(), lr), nn.CrossEntropyLoss()


def plain_loop(loader, network, optimizer, loss_func, epochs):
    for _ in range(epochs):
        losses = []
        for features, target in loader:
            optimizer.zero_grad()
            loss = loss_func(network(features), target)
            loss.backward()
            optimizer.step()
            losses.append((loss.item(), len(target)))
    return dict(network.state_dict()), losses


class Signal(wellcar.Callback):
    def __init__(self, step, number=signal.SIGTERM):
        self.step, self.number = step, number

    def on_step(self, run):
        if run.step == self.step:
            os.kill(os.getpid(), self.number)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("loader", LOADERS)
def test_the_weights_and_losses_are_those_of_a_plain_loop(loader, tmp_path, capsys):
    expected, losses = plain_loop(*parts(loader), 3)
    wellcar.Trainer().run(*parts(loader), 3, model_dir="model")
    assert_same_weights(tmp_path / "model", expected)
    lines = metric_lines(capsys.readouterr().out)
    assert lines["total_loss"][2] == pytest.approx(sum(loss for loss, _ in losses), rel=1e-5)
    mean = sum(loss * size for loss, size in losses) / sum(size for _, size in losses)
    assert lines["loss"][2] == pytest.approx(mean, rel=1e-5)
    assert os.listdir(tmp_path) == ["model"]


def test_it_says_what_it_runs_on_and_leaves_the_optimizer_alone(capsys):
    loader, network, optimizer, loss_func = parts()
    groups = copy.deepcopy(optimizer.state_dict()["param_groups"])
    wellcar.Trainer().run(loader, network, optimizer, loss_func, 1)
    said = capsys.readouterr().err
    assert all(part in said for part in (" on c", "7 batches of size 8", "mean loss", "total loss"))
    assert optimizer.state_dict()["param_groups"] == groups


@pytest.mark.parametrize("loader", [name for name in LOADERS if name != "one batch"])
def test_it_resumes_bit_for_bit(loader, tmp_path):
    expected, _ = plain_loop(*parts(loader), 4)
    for seed, step in enumerate((3, 7, 9, 12, 14)):
        with pytest.raises(SystemExit, match="143"):
            # A restarted program need not start from the same weights or random state.
            wellcar.Trainer(checkpoint_dir="c", callbacks=[Signal(step)]).run(
                *parts(loader, seed), 4, model_dir="model"
            )
        assert read_json(tmp_path / "model" / "model.json")["complete"] is False
    wellcar.Trainer(checkpoint_dir="c").run(*parts(loader, 8), 4, model_dir="model")
    assert_same_weights(tmp_path / "model", expected)
    wellcar.Trainer(checkpoint_dir="c").run(*parts(loader, 9), 5, model_dir="model")
    assert_same_weights(tmp_path / "model", plain_loop(*parts(loader), 5)[0])


def test_ctrl_c_saves_then_interrupts_and_the_handlers_come_back(tmp_path):
    before = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    with pytest.raises(KeyboardInterrupt):
        wellcar.Trainer(checkpoint_dir="c", output_dir="out", callbacks=[Signal(2, signal.SIGINT)]).run(*parts(), 1)
    assert list(tmp_path.glob("c/*/step-000000002-*.json"))
    assert statuses(tmp_path / "out") == ["killed"]
    assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == before


def test_another_program_does_not_resume(capsys):
    wellcar.Trainer(checkpoint_dir="c").run(*parts(), 1)
    for other in (parts(lr=0.01), parts("augmented"), (*parts()[:3], nn.CrossEntropyLoss(label_smoothing=0.1))):
        wellcar.Trainer(checkpoint_dir="c").run(*other, 1)
    said = capsys.readouterr().err
    assert said.count("This is a new job") == 3
    assert "Resumed" not in said


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.pixels = nn.Embedding(256, 2), nn.Linear(4, 2)

    def forward(self, features):
        return self.words(features[0]).mean(1) + self.pixels(features[1])


IDS = (X.abs() * 50).long()


@pytest.mark.parametrize(
    ("features", "build", "wanted"),
    [
        (IDS.to(torch.uint8), lambda: nn.Linear(4, 2), IDS.float()),
        (IDS, lambda: nn.Linear(4, 2), IDS.float()),
        (X.double(), lambda: nn.Linear(4, 2), X),
        (X, lambda: nn.Linear(4, 2).double(), X.double()),
        (IDS, lambda: nn.EmbeddingBag(256, 2), IDS),
        (IDS.to(torch.uint8), lambda: nn.EmbeddingBag(256, 2), IDS),
        ([IDS, IDS], Mixed, [IDS, IDS.float()]),
    ],
)
def test_features_get_the_models_float_type_but_ids_do_not(features, build, wanted):
    network = build()
    twin = copy.deepcopy(network)
    wellcar.Trainer().run(
        [(features, Y)], network, torch.optim.SGD(network.parameters(), 0.01), nn.CrossEntropyLoss(), 2, "cpu"
    )
    expected, _ = plain_loop([(wanted, Y)], twin, torch.optim.SGD(twin.parameters(), 0.01), nn.CrossEntropyLoss(), 2)
    assert_same_weights(dict(network.state_dict()), expected)


def test_a_summed_loss_trains_as_a_sum_and_is_reported_as_a_mean():
    expected, losses = plain_loop(*parts()[:3], nn.CrossEntropyLoss(reduction="sum"), 1)
    loader, network, optimizer, _ = parts()
    metrics = wellcar.Trainer().run(loader, network, optimizer, nn.CrossEntropyLoss(reduction="sum"), 1)
    assert_same_weights(dict(network.state_dict()), expected)
    assert metrics["loss"] == pytest.approx(sum(loss for loss, _ in losses) / 50, rel=1e-5)


def test_validation_and_metrics_keep_the_last_weights_unless_asked():
    def accuracy(output, target):
        return (output.argmax(1) == target).float().mean()

    extra = {"validation": DataLoader(TensorDataset(X, 1 - Y), 16), "metrics": [accuracy]}
    loader, network, optimizer, loss_func = parts()
    last = wellcar.Trainer().run(loader, network, optimizer, loss_func, 4, **extra)
    assert_same_weights(dict(network.state_dict()), plain_loop(*parts(), 4)[0])
    assert last["val_accuracy"] == pytest.approx(accuracy(network.eval()(X), 1 - Y).item())
    assert wellcar.Trainer(patience=1).run(*parts(), 4, **extra)["val_loss"] < last["val_loss"]


def test_wrappers_leave_no_prefix(tmp_path):
    loader, network, optimizer, loss_func = parts()
    wellcar.Trainer().run(loader, torch.compile(network, backend="eager"), optimizer, loss_func, 1, model_dir="model")
    assert weights(tmp_path / "model").keys() == network.state_dict().keys()


@pytest.mark.parametrize(
    ("settings", "loader", "message"),
    [
        ({"epoch": 1}, [(X, Y)], "Did you mean 'epochs'"),
        ({"batch_size": 4}, [(X, Y)], "the DataLoader decides"),
        ({}, [(X, Y, Y)], "A batch has 3 items"),
        ({}, [], "gave no batch"),
        ({"model_dir": os.devnull + "/model"}, [(X, Y)], "Cannot write"),
    ],
)
def test_mistakes_are_named(settings, loader, message):
    with pytest.raises(wellcar.UserError, match=message):
        wellcar.Trainer(**settings).run(loader, *parts()[1:], 1)


UNDER_TORCHRUN = """
import torch, wellcar
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
import os
torch.manual_seed(0)
data, network = TensorDataset(torch.randn(16, 4), torch.randn(16, 1)), torch.nn.Linear(4, 1)
size, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
loader = DataLoader(data, 8 // size, sampler=DistributedSampler(data, size, rank))
optimizer = torch.optim.SGD(network.parameters(), 0.1)
wellcar.Trainer().run(loader, network, optimizer, torch.nn.MSELoss(), 3, "cpu", f"model-{size}")
"""


def test_under_a_launcher_each_ranks_loader_is_its_share(tmp_path):
    exec(UNDER_TORCHRUN, {})
    shared = {**os.environ, "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    ranks = [
        subprocess.Popen([sys.executable, "-c", UNDER_TORCHRUN], env=shared | {"RANK": rank}, stdout=subprocess.PIPE)
        for rank in "01"
    ]
    assert [rank.communicate()[0].count(b"## loss ##") for rank in ranks] == [3, 0]
    assert [rank.returncode for rank in ranks] == [0, 0]
    torch.testing.assert_close(weights(tmp_path / "model-2"), weights(tmp_path / "model-1"))


class Scaled(nn.Linear):
    def __init__(self, scale, activation=torch.relu):
        super().__init__(4, 2)
        self.scale, self.activation = scale, activation


def weighted(weight):
    return lambda output, target: weight * nn.functional.cross_entropy(output, target)


def fingerprint(loader=((X, Y),), network=None, loss=nn.functional.cross_entropy, ranks=1, **options):
    network = network or nn.Linear(4, 2)
    optimizer = torch.optim.SGD(network.parameters(), **{"lr": 0.1, "momentum": 0.9, **options})
    return identify(wellcar.Settings(), {"train": loader}, network, optimizer, loss, ranks).fingerprint


VARIED = {
    "fold": lambda n: {"loader": DataLoader(TensorDataset(X, Y), 8, sampler=SubsetRandomSampler(range(n, n + 20)))},
    "subset": lambda n: {"loader": DataLoader(Subset(Noisy(0), [*range(39), 40 + n]), 8)},
    "drop_last": lambda n: {"loader": DataLoader(TensorDataset(X, Y), 8, drop_last=n == 1)},
    "collate": lambda n: {"loader": DataLoader(Noisy(), 8, collate_fn=partial(sorted, reverse=n == 1))},
    "partial": lambda n: {"loss": partial(nn.functional.cross_entropy, label_smoothing=n / 10)},
    "closure": lambda n: {"loss": weighted(n)},
    "class weights": lambda n: {"loss": nn.CrossEntropyLoss(torch.tensor([1.0, n]))},
    "attribute": lambda n: {"network": Scaled(n)},
    "activation": lambda n: {"network": Scaled(1, torch.tanh if n == 1 else torch.relu)},
    "heads": lambda n: {"network": nn.MultiheadAttention(4, n)},
    "whole lr": lambda n: {"lr": n},
    "nesterov": lambda n: {"nesterov": n == 1},
    "ranks": lambda n: {"ranks": n},
}


@pytest.mark.parametrize("varied", VARIED)
def test_runs_that_share_a_checkpoint_folder_are_told_apart(varied):
    first, again, other = (fingerprint(**VARIED[varied](n)) for n in (1, 1, 2))
    assert first == again != other


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(()))

    def forward(self, output, target):
        return nn.functional.cross_entropy(output / self.temperature, target)


def test_lazy_layers_and_a_loss_that_learns_resume():
    def run(epochs, **settings):
        torch.manual_seed(0)
        network, loss = nn.LazyLinear(2), Tempered()
        optimizer = torch.optim.Adam([*network.parameters(), *loss.parameters()], 0.1)
        wellcar.Trainer(**settings).run([(X, Y)], network, optimizer, loss, epochs)
        return dict(network.state_dict())

    run(2, checkpoint_dir="c")
    assert_same_weights(run(4, checkpoint_dir="c"), run(4))


def test_a_signal_in_the_last_moments_still_ends_the_program(tmp_path):
    class Late(wellcar.Callback):
        def on_end(self, run, metrics):
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(SystemExit, match="143"):
        wellcar.Trainer(callbacks=[Late()]).run(*parts(), 1, model_dir="model")
    assert read_json(tmp_path / "model" / "model.json")["complete"] is True


def test_data_workers_are_out_of_reach_of_a_signal_to_the_programs_group():
    seen = []

    def collate(samples):
        return X[:2], torch.tensor([os.getpgrp(), int(os.environ["STARTED"])])

    def loss(output, target):
        seen.append(target.tolist())
        return output.sum()

    def start(index):
        os.environ["STARTED"] = "7"

    loader = DataLoader(Noisy(), 50, num_workers=1, collate_fn=collate, worker_init_fn=start)
    wellcar.Trainer().run(loader, *parts()[1:3], loss, 1)
    ((group, started),) = seen
    assert group != os.getpgrp()
    assert started == 7
    assert loader.worker_init_fn is start


def test_an_optimizer_of_another_network_is_refused():
    with pytest.raises(wellcar.UserError, match="holds none of this network's parameters"):
        wellcar.Trainer().run(*parts()[:2], *parts()[2:], 1)


def test_one_metric_needs_no_list_and_two_need_different_names():
    def one(output, target):
        return 1

    assert wellcar.Trainer().run(*parts(), 1, validation=[(X, Y)], metrics=one)["val_one"] == 1
    with pytest.raises(wellcar.UserError, match="name of its own"):
        wellcar.Trainer().run(*parts(), 1, validation=[(X, Y)], metrics=[one, one])


def test_validation_that_can_be_read_only_once_is_named():
    with pytest.raises(wellcar.UserError, match="can be read only once"):
        wellcar.Trainer().run(*parts(), 2, validation=iter([(X, Y)]))


def test_the_loss_and_its_class_weights_move_to_the_device():
    class Moved(nn.CrossEntropyLoss):
        def to(self, device):
            self.device = device

    loss = Moved()
    wellcar.Trainer().run(*parts()[:3], loss, 1, "cpu")
    assert loss.device == torch.device("cpu")
