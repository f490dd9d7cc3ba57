"""A model's layers and their sizes, as text."""

from torch import nn

_DEPTH = 3


def count_parameters(module: nn.Module, trained_only: bool = False) -> int:
    """A lazy layer has none until its first batch."""
    counted = (p for p in module.parameters() if p.requires_grad or not trained_only)
    return sum(p.numel() for p in counted if not nn.parameter.is_lazy(p))


def summarize(model: nn.Module) -> str:
    rows = [("layer", "type", "parameters")]
    for name, module in model.named_modules():
        if name and name.count(".") < _DEPTH:
            details = " ".join(module.extra_repr().split())
            rows.append((name, type(module).__name__ + (details and f"({details})"), f"{count_parameters(module):,}"))
    names, kinds, sizes = (max(len(row[column]) for row in rows) for column in range(3))
    table = "\n".join(f"{name:<{names}}  {kind:<{kinds}}  {size:>{sizes}}" for name, kind, size in rows)
    totals = f"{count_parameters(model):,} parameters, {count_parameters(model, trained_only=True):,} trained"
    return f"{type(model).__name__}: {totals}\n\n{table}\n"
