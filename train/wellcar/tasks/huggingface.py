"""Load a transformers model and its tokenizer for a task, and save them so that plain transformers can."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from wellcar.engine.task import Task
from wellcar.job.errors import UserError, require
from wellcar.tasks.pretrained import local_model, unloadable


def load(task: Task, auto_class: str, **options: Any) -> Any:
    """`transformers.AUTO_CLASS.from_pretrained`, from the saved model if there is one."""
    transformers = require("transformers", "text")
    # Their progress bars fill a cloud's log, and their warnings are about things that we check or intend.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    source = task.folder or local_model(task, task.settings.model) or task.settings.model
    damaged = require("safetensors", "text").SafetensorError
    try:
        return getattr(transformers, auto_class).from_pretrained(str(source), trust_remote_code=False, **options)
    except (OSError, ValueError, damaged) as error:
        raise unloadable(task, str(source), error) from None


def load_tokenizer(task: Task) -> Any:
    tokenizer = load(task, "AutoTokenizer")
    # Given a folder without a tokenizer's files, transformers builds one that knows only its special tokens.
    if len(tokenizer) <= len(set(tokenizer.all_special_tokens)):
        raise UserError(f"The model {task.settings.model} has no tokenizer. Save the tokenizer in the same folder.")
    if tokenizer.pad_token is None:
        if tokenizer.eos_token is None:
            raise UserError(f"The tokenizer of {task.settings.model} has no padding or end token. Add one to it.")
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def load_model(task: Task, auto_class: str, **options: Any) -> Any:
    model, report = load(task, auto_class, output_loading_info=True, **options)
    names = {name for name, _ in model.named_parameters()}
    # A new head is expected. A new body means that the weights belong to another architecture.
    if len(names & set(report["missing_keys"])) > len(names) / 2:
        raise UserError(
            f"The weights of {task.settings.model} do not fit the {type(model).__name__} in its config.json."
        )
    return model


def positions(config: Any) -> int:
    """The longest sequence that the model takes. Some models have no limit."""
    most = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    return most if most > 0 else 1 << 30


def token_limit(task: Task, tokenizer: Any, usual: int) -> int:
    """`max_length` if the model can take it; by default `usual`, or less for a model with fewer positions."""
    most = int(min(tokenizer.model_max_length, positions(load(task, "AutoConfig"))))
    if (task.settings.max_length or 0) > most:
        raise UserError(f"max_length is {task.settings.max_length}, but {task.settings.model} takes {most} at most.")
    return int(task.settings.max_length or min(usual, most))


def save(model: Any, tokenizer: Any, folder: Path, weights: Mapping[str, torch.Tensor] | None = None) -> None:
    model.save_pretrained(folder, state_dict=weights)
    tokenizer.save_pretrained(folder)
    # safetensors makes its files private, and a job's outputs are often collected by another user.
    for file in folder.rglob("*.safetensors"):
        if file.stat().st_mode != (mode := (folder / "config.json").stat().st_mode):
            file.chmod(mode)
