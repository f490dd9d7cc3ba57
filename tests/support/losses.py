"""Losses that are not plain means over samples, on outputs of shape (samples, 3, 6) and tags that are padded."""

import torch
from torch import nn
from torch.nn import functional as F

import wellcar

_random = torch.Generator().manual_seed(0)
FEATURES = torch.randn(14, 4, 6, generator=_random)
TAGS = torch.randint(3, (14, 6), generator=_random)
# The first batch of 7 has no padding, so it does not give a masked mean away. One later sample is all padding.
for _row, _length in enumerate([1, 6, 0, 2, 5, 1, 3], start=7):
    TAGS[_row, _length:] = -100
WEIGHTS = torch.tensor([1.0, 20.0, 3.0])


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv1d(4, 5, 1), nn.Tanh(), nn.Conv1d(5, 3, 1))


def each(output, tags):
    return F.cross_entropy(output, tags, reduction="none")


class Doubled(nn.CrossEntropyLoss):
    def forward(self, output, tags):
        return 2 * super().forward(output, tags)


class Tempered(nn.Module):
    """Every sample is compared with every other."""

    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(0.7))

    def forward(self, output, tags):
        return F.cross_entropy(output[:, 0] @ output[:, 1].T / self.temperature, torch.arange(len(output)))


def dice(output, tags):
    shares, wanted = output.softmax(1), F.one_hot(tags.clamp(min=0), 3).transpose(1, 2)
    return (1 - 2 * (shares * wanted).sum((0, 2)) / (shares + wanted).sum((0, 2))).mean()


def guarded(output, tags):
    return each(output, tags)[tags >= 0].mean() if (tags >= 0).any() else output.sum() * 0


def by_length(output, tags):
    kept = each(output, tags)[tags >= 0]
    return kept.sum() / max(1, len(kept))


def declared(output, tags):
    count = (tags >= 0).sum()
    return wellcar.Loss(each(output, tags).sum() * count.clamp(min=1).reciprocal(), count)


COUNTED = {
    "module": nn.CrossEntropyLoss,
    "weights and smoothing": lambda: nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1),
    "subclass": Doubled,
    "flattened": lambda: lambda out, tags: F.cross_entropy(out.transpose(1, 2).flatten(0, 1), tags.flatten()),
    "nll": lambda: lambda out, tags: F.nll_loss(out.log_softmax(1), tags.clamp(min=0), WEIGHTS, ignore_index=0),
    "probabilities": lambda: lambda out, tags: F.cross_entropy(out, (out.detach() * 3).softmax(1), WEIGHTS),
    "masked": lambda: lambda out, tags: each(out, tags).sum() / (tags >= 0).sum(),
    "clamped": lambda: lambda out, tags: each(out, tags).sum() / (tags >= 0).float().sum().clamp(min=1),
    "read": lambda: lambda out, tags: each(out, tags).sum() / max(1, (tags >= 0).sum().item()),
    "selected": lambda: lambda out, tags: each(out, tags)[tags >= 0].mean(),
    "guarded": lambda: guarded,
    "by length": lambda: by_length,
    "python's max": lambda: lambda out, tags: each(out, tags).sum() / max((tags >= 0).sum(), 1),
    "nanmean": lambda: lambda out, tags: torch.where(tags >= 0, each(out, tags), torch.nan).nanmean(),
    "two heads": lambda: lambda out, tags: F.cross_entropy(out, tags) + 0.4 * F.cross_entropy(out.flip(1), tags),
    "declared": lambda: declared,
    "summed": lambda: lambda out, tags: F.cross_entropy(out, tags, reduction="sum"),
    "summed module": lambda: nn.CrossEntropyLoss(reduction="sum"),
}
JOINED = {
    "two terms": lambda: lambda out, tags: F.cross_entropy(out, tags) + out.square().mean(),
    "contrastive": Tempered,
    "dice": lambda: dice,
    "root": lambda: lambda out, tags: out.square().mean().sqrt(),
    "bare sum": lambda: lambda out, tags: each(out, tags).sum() / 50,
}


def parameters(network, loss):
    return [*network.parameters(), *(loss.parameters() if isinstance(loss, nn.Module) else ())]


def after_whole_batches(make_loss):
    """The parameters after a plain loop over two batches of 7."""
    model, loss = network(), make_loss()
    optimizer = torch.optim.SGD(parameters(model, loss), 0.05)
    for features, tags in zip(FEATURES.split(7), TAGS.split(7), strict=True):
        optimizer.zero_grad()
        value = loss(model(features), tags)
        (value.value if isinstance(value, wellcar.Loss) else value).backward()
        optimizer.step()
    return parameters(model, loss)
