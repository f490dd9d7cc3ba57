"""Which setting an unknown name was meant to be. These are only ever suggested: no name is taken from a task."""

from collections.abc import Iterable

_GLOBAL = "Ours is the batch of one optimizer step, over all devices and accumulation steps, so multiply by those."
# For each of our settings, its names in Hugging Face's libraries and elsewhere, and how the meaning differs.
_ELSEWHERE = (
    ("lr", "learning_rate", ""),
    ("epochs", "num_train_epochs", "It is a whole number; for part of an epoch, give max_steps."),
    ("epochs", "max_epochs", ""),
    ("max_steps", "steps max_train_steps", ""),
    ("batch_size", "bs", ""),
    ("batch_size", "per_device_train_batch_size per_gpu_train_batch_size train_batch_size", _GLOBAL),
    (
        "micro_batch_size",
        "gradient_accumulation_steps accumulate_grad_batches",
        "Give the whole batch of one optimizer step as batch_size. It is split into forward passes of "
        "micro_batch_size, by default as large as fit, and their gradients are added up.",
    ),
    ("micro_batch_size", "per_device_eval_batch_size eval_batch_size", "It limits the passes of training too."),
    ("micro_batch_size", "auto_find_batch_size", "Leave it out, and it is as large as fits."),
    ("model", "model_name_or_path pretrained_model_name_or_path model_id", ""),
    ("revision", "model_revision", ""),
    ("warmup", "warmup_ratio warmup_steps", "Below 1 it is a share of all steps, and from 1 up a number of steps."),
    ("schedule", "lr_scheduler_type lr_scheduler", "It is constant, cosine or linear, each after any warmup."),
    ("optimizer", "optim", "It is adamw, adam, sgd, adagrad or rmsprop."),
    ("clip_norm", "max_grad_norm gradient_clip_val", ""),
    ("label_smoothing", "label_smoothing_factor", ""),
    ("precision", "bf16 fp16 tf32 mixed_precision", "It takes the type as its value, as in --precision bf16."),
    ("precision", "dtype torch_dtype", "It is the type of the arithmetic, not that of the saved weights."),
    ("max_length", "max_seq_length max_seq_len model_max_length block_size", ""),
    ("pack", "packing", ""),
    ("lora_rank", "lora_r", ""),
    ("lora_rank", "lora use_lora use_peft", "A rank above 0, such as 16, turns LoRA on."),
    ("lora_modules", "lora_target_modules target_modules", "Leave it out for all linear layers."),
    ("quantize", "load_in_4bit", "It takes a value: --quantize 4bit."),
    ("train", "data train_file", ""),
    ("train", "dataset dataset_name", "It takes a file, a folder or an s3:// prefix, and no name on the hub."),
    ("validation", "val validation_file eval_file", ""),
    ("validation_fraction", "validation_split test_split test_size", ""),
    ("validation_fraction", "validation_split_percentage", "It is a share, so 5% is 0.05."),
    ("target", "label label_column label_column_name", ""),
    ("text_columns", "text_column_name text_column_names", ""),
    ("eval_every", "eval_steps eval_strategy evaluation_strategy", "It counts steps. Leave it out for each epoch."),
    ("log_every", "logging_steps", ""),
    ("checkpoint_every", "save_steps save_strategy", "It takes a number of steps, or a time such as 5m."),
    ("keep_checkpoints", "save_total_limit", ""),
    ("resume_from", "resume_from_checkpoint", "It is for another run's outputs. The same command resumes by itself."),
    ("fresh", "overwrite_output_dir", "It deletes this job's checkpoints and starts over."),
    ("monitor", "metric_for_best_model", "Our metrics' names begin with val_, not eval_."),
    ("monitor", "load_best_model_at_end", "The weights that are best by that metric are always the ones saved."),
    ("monitor_mode", "greater_is_better", "It is min or max."),
    ("patience", "early_stopping early_stopping_patience", ""),
    ("time_column", "date_column", ""),
    ("ignore", "exclude drop drop_columns", ""),
    ("hidden", "hidden_size hidden_dim hidden_layers", "It lists the layers' widths, as in 256,128."),
    ("trackers", "report_to", ""),
    ("tensorboard_dir", "logging_dir", ""),
    ("output_dir", "out", ""),
    ("workers", "dataloader_num_workers", ""),
    ("processes", "gpus nproc_per_node", ""),
    ("device", "no_cuda use_cpu", "It takes a value: --device cpu."),
    ("strategy", "fsdp deepspeed", "To shard the model, give --strategy fsdp. It takes no configuration."),
    ("compile", "torch_compile", ""),
)
# With or without these words, a name means the same.
_FILLERS = {"n", "num", "number", "of", "use", "name", "path", "file", "data", "dir", "col", "column", "rate", "random"}
_LONG_NAME = 8


def suggestion(name: str, known: Iterable[str]) -> str:
    """Sentences to append to a message, with a leading space, or nothing. `name` is canonical."""
    names = sorted(known, key=lambda ours: (len(ours), ours))
    others = {other: (ours, note) for ours, spellings, note in _ELSEWHERE for other in spellings.split()}
    if name not in others and (meant := _mistyped(name, names) or _reworded(name, names)):
        return f" Did you mean {meant!r}?"
    ours, note = others.get(name) or others.get(_mistyped(name, list(others)), ("", ""))
    return f" Did you mean {ours!r}? {note}".rstrip() if ours in names else ""


def _mistyped(name: str, names: list[str]) -> str:
    slips = {other: _slips(name.replace("_", ""), other.replace("_", "")) for other in names}
    most = 2 if len(name) >= _LONG_NAME else 1
    near = [other for other in names if slips[other] <= most and _begins_alike(name, other)]
    return min(near, key=lambda other: slips[other], default="")


def _begins_alike(name: str, other: str) -> bool:
    """A name with another first letter is another word, such as `revision` or `patch_size`, unless that letter slid."""
    return name[:1] == other[:1] or other in (name[1:], other[:1] + name, name[1::-1] + name[2:])


def _reworded(name: str, names: list[str]) -> str:
    """Such as `num_workers`, `size_batch`, or the start of a name."""
    words = {word.removesuffix("s") for word in name.split("_") if word not in _FILLERS}
    same = [other for other in names if words == {word.removesuffix("s") for word in other.split("_")}]
    begun = [other for other in names if len(name) >= 4 and other.startswith(name)]
    return next(iter(same + begun), "")


def _slips(one: str, other: str) -> int:
    """How many letters must be added, dropped, changed or swapped with a neighbour. Any count above 2 is 3."""
    if abs(len(one) - len(other)) > 2:
        return 3
    rows = [list(range(len(other) + 1))]
    for down, letter in enumerate(one, 1):
        row = [down]
        for across, wanted in enumerate(other, 1):
            choices = [row[-1] + 1, rows[-1][across] + 1, rows[-1][across - 1] + (letter != wanted)]
            if down > 1 and across > 1 and (letter, one[down - 2]) == (other[across - 2], wanted):
                choices.append(rows[-2][across - 2] + 1)
            row.append(min(choices))
        rows.append(row)
    return min(3, rows[-1][-1])
