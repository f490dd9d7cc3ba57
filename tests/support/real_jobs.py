"""A small job for each built-in task, on real data that is already on every machine.

The wines and the digits are scikit-learn's copies of UCI's sets. The text is Python's own reference manual, and
scikit-learn's descriptions of its data. The models are built from a config, with a tokenizer fitted to that text.
"""

import csv
import re
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from support.media import write_records


def write_jobs(folder):
    """Returns each job's settings, and its input for `predict` with the number of rows in that."""
    from sklearn import datasets

    datasets.load_wine(as_frame=True).frame.to_csv(folder / "wine.csv", index=False)
    digits = datasets.load_digits()
    np.savez(folder / "digits.npz", x=(digits.images[:240] * 15).astype(np.uint8), y=digits.target[:240])
    described = sorted(Path(datasets.__file__).with_name("descr").glob("*.rst"))
    sources = {"python": [topics[name] for name in sorted(topics)], "data": [file.read_text() for file in described]}
    sentences = {label: _sentences(texts)[:70] for label, texts in sources.items()}
    with open(folder / "sentences.csv", "w", newline="") as file:
        csv.writer(file).writerows([("text", "source"), *((one, key) for key in sentences for one in sentences[key])])
    manual = _sentences(sources["python"])[:200]
    write_records(folder / "manual.jsonl", [{"text": sentence} for sentence in manual])
    (folder / "prompts.txt").write_text("The value of\nA class is\n")
    write_models(folder, [*manual, *sentences["data"]])
    lm = {"task": "lm", "train": "manual.jsonl", "model": "llama", "max_length": 128, "max_new_tokens": 3, "lr": 0.01}
    lm |= {"batch_size": 4}
    text = {"task": "text", "train": "sentences.csv", "target": "source", "model": "bert", "lr": 0.003}
    return {
        "tabular": ({"train": "wine.csv", "target": "target", "batch_size": 16, "lr": 0.01}, "wine.csv", 178),
        "image": ({"train": "digits.npz", "batch_size": 24}, "digits.npz", 240),
        "text": (text | {"batch_size": 12}, "sentences.csv", 140),
        "lm": (lm, "prompts.txt", 2),
        "lora": (lm | {"lora_rank": 4, "gradient_checkpointing": True}, "prompts.txt", 2),
    }


def write_models(folder, texts):
    """`bert` and `llama`. The second has grouped heads, and an output layer apart from its embedding."""
    import torch
    import transformers
    from tokenizers import ByteLevelBPETokenizer

    fitted = ByteLevelBPETokenizer()
    fitted.train_from_iterator(texts, vocab_size=500, special_tokens=["<end>"], show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=fitted._tokenizer, eos_token="<end>")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"vocab_size": len(tokenizer), "max_position_embeddings": 256}
    torch.manual_seed(0)
    llama = transformers.LlamaConfig(num_key_value_heads=2, bos_token_id=0, eos_token_id=0, **sizes)
    transformers.LlamaForCausalLM(llama).save_pretrained(folder / "llama")
    transformers.BertModel(transformers.BertConfig(**sizes)).save_pretrained(folder / "bert")
    for name in ("llama", "bert"):
        tokenizer.save_pretrained(folder / name)


def _sentences(texts):
    found = (re.findall(r"[A-Z][\w ,()'-]{40,200}\.", " ".join(text.split())) for text in texts)
    return list(dict.fromkeys(sentence for some in found for sentence in some))
