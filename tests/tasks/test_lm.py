"""Corpora, packing, the loss and the export of a language model, in this process."""

import bz2
import json
import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.media import prepared, reviews, tiny_decoder, tiny_encoder, write_records
from wellcar.base.errors import UserError
from wellcar.data.text import corpus
from wellcar.engine.evaluate import evaluate_dataset
from wellcar.job.channel import Channel
from wellcar.model.warm_start import warm_state
from wellcar.model.write import write_model
from wellcar.tasks.lm.packing import pack

TEXT = "".join(f"{text}.\n" + "\n" * (n % 2) for n, (text, _) in enumerate(reviews(40)))
TURNS = "{% for m in messages %}<turn>{{ m.role }}\nTHOUGHT{{ m.content }}<end>{% endfor %}"
ASK = "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
TEMPLATES = {
    "none": None,
    "plain": TURNS.replace("THOUGHT", "") + ASK,
    # As reasoning models do, it writes the last reply unlike the earlier ones.
    "rewriting": TURNS.replace("THOUGHT", "{% if loop.last and m.role == 'assistant' %}hm {% endif %}") + ASK,
}


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


CHATS = [{"messages": chat(text, label)} for text, label in reviews(20)]


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    return tiny_decoder(tmp_path_factory.mktemp("decoder"))


def lm_task(tmp_path, data, model, **values):
    return prepared("lm", tmp_path, {"train": data}, model=model, validation_fraction=0, **values)


def scores(task):
    return evaluate_dataset(task, task.model().eval(), task.datasets()["train"], torch.device("cpu"), "test")


def learned_text(task, model):
    rows = task.datasets()["train"]
    targets = task.collate([rows[row] for row in range(len(rows))])["targets"]
    return AutoTokenizer.from_pretrained(model).decode(targets[targets >= 0])


@torch.no_grad()
def test_perplexity_agrees_with_transformers(tmp_path, decoder, monkeypatch):
    monkeypatch.setattr(corpus, "_CHUNK", 100)
    (tmp_path / "a.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-16"))
    ours = scores(lm_task(tmp_path, tmp_path / "a.txt", decoder, max_length=48, batch_size=3))
    tokenizer, model = AutoTokenizer.from_pretrained(decoder), AutoModelForCausalLM.from_pretrained(decoder)
    blocks = torch.tensor([[*tokenizer(TEXT).input_ids, tokenizer.eos_token_id]]).split(48, 1)
    total = sum(model(block, labels=block).loss * (block.numel() - 1) for block in blocks)
    direct = math.exp(total / sum(block.numel() - 1 for block in blocks))
    assert ours["test_perplexity"] == pytest.approx(direct, rel=1e-5)
    assert ours["test_loss"] == pytest.approx(math.log(direct), rel=1e-5)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_packing_saves_rows_and_changes_no_score(tmp_path, kind):
    data, model = write_records(tmp_path / "a.jsonl", CHATS), tiny_decoder(tmp_path / "model", kind)
    packed, apart = (lm_task(tmp_path, data, model, pack=choice) for choice in (True, False))
    assert len(packed.datasets()["train"]) <= len(apart.datasets()["train"]) / 2
    assert scores(packed) == pytest.approx(scores(apart), rel=1e-5)


def test_a_model_that_cannot_keep_packed_documents_apart_says_so(tmp_path, capsys):
    task = lm_task(tmp_path, write_records(tmp_path / "a.jsonl", CHATS), tiny_decoder(tmp_path / "model", "bloom"))
    assert scores(task)["test_perplexity"] > 1
    assert "--pack false" in capsys.readouterr().err


@given(st.lists(st.integers(2, 16), min_size=1))
def test_packing_keeps_each_sequence_once_and_wastes_less_than_half(lengths):
    rows = list(pack(np.arange(len(lengths)), np.array(lengths), 16))
    assert sorted(index for row in rows for index in row) == list(range(len(lengths)))
    filled = [sum(lengths[index] for index in row) for row in rows]
    assert max(filled) <= 16
    assert sum(size <= 8 for size in filled) <= 1


@pytest.mark.parametrize(
    ("template", "learned"),
    [("none", " great<end> it<end>"), ("plain", "great<end>it<end>"), ("rewriting", "great<end>hm it<end>")],
)
def test_only_the_assistant_is_learned(tmp_path, template, learned):
    model = tiny_decoder(tmp_path / "model", template=TEMPLATES[template])
    data = write_records(tmp_path / "a.jsonl", [{"messages": chat("was it great", "great", "so it", "it")}])
    assert learned_text(lm_task(tmp_path, data, model), model) == learned


@pytest.mark.parametrize("kind", ["jsonl", "json", "parquet"])
@pytest.mark.parametrize(
    "record",
    [
        {"messages": chat("we saw", "fine")},
        {"conversations": [{"from": "human", "value": "we saw"}, {"from": "gpt", "value": "fine"}]},
        {"instruction": "we saw", "input": "", "output": "fine"},
        {"prompt": "we saw", "completion": " fine"},
        {"text": "we fine"},
    ],
    ids=lambda record: next(iter(record)),
)
def test_the_usual_layouts_of_records_are_read(tmp_path, decoder, record, kind):
    write_records(tmp_path / "a.jsonl", [record] * 2)
    (tmp_path / "a.json").write_text(json.dumps([record] * 2, indent=1))
    pq.write_table(pa.Table.from_pylist([record] * 2), tmp_path / "a.parquet")
    assert learned_text(lm_task(tmp_path, tmp_path / f"a.{kind}", decoder), decoder) == " fine<end>" * 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{'text': 'a'}", "not valid JSON"),
        ('{"body": "a"}', "a record needs.*'body'"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "this chat has no assistant"),
        ('{"messages": [{"role": "user"}]}', "each message needs"),
        ('{"messages": "hello"}', "messages must be a list"),
        ('{"text": "\\ud83d"}', "the text holds half"),
        ("7", "give each record as an object"),
    ],
)
def test_a_bad_record_is_named_by_its_line(tmp_path, decoder, line, message):
    (tmp_path / "a.jsonl").write_text(f'{{"text": "fine"}}\n\n{line}\n')
    with pytest.raises(UserError, match=rf"a\.jsonl, line 3: {message}"):
        lm_task(tmp_path, tmp_path / "a.jsonl", decoder).datasets()


def test_an_encoder_is_refused_since_it_would_see_the_answer(tmp_path):
    with pytest.raises(UserError, match="not a causal model"):
        lm_task(tmp_path, write_records(tmp_path / "a.jsonl", CHATS), tiny_encoder(tmp_path / "model"))


def test_unknown_lora_modules_are_answered_with_the_known(tmp_path, decoder):
    data = write_records(tmp_path / "a.jsonl", CHATS)
    with pytest.raises(UserError, match=r"q_proj.*from: c_attn"):
        lm_task(tmp_path, data, decoder, lora_rank=2, lora_modules="q_proj").model()


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize("rank", [0, 2])
def test_the_export_computes_the_same_in_plain_transformers(tmp_path, kind, rank):
    base, data = tiny_decoder(tmp_path / "base", kind), write_records(tmp_path / "a.jsonl", CHATS)
    task = lm_task(tmp_path, data, base, lora_rank=rank, gradient_checkpointing=True)
    model, batch = task.model(), task.collate([task.datasets()["train"][0]])
    task.loss(model, batch).value.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    task.export(model.eval(), tmp_path / "out")
    wanted, ids = model(input_ids=batch["input_ids"]).logits, batch["input_ids"]
    assert not torch.allclose(AutoModelForCausalLM.from_pretrained(base)(ids).logits, wanted, atol=1e-3)
    for folder in ["out", "out/adapter"][: 2 if rank else 1]:
        found = AutoModelForCausalLM.from_pretrained(tmp_path / folder)(ids).logits
        torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").apply_chat_template(chat("a"), tokenize=False) == "User: a\n"


def test_lora_keeps_frozen_weights_in_bf16_when_it_computes_in_bf16(tmp_path, decoder):
    task = lm_task(tmp_path, write_records(tmp_path / "a.jsonl", CHATS), decoder, lora_rank=2, precision="bf16")
    model = task.model()
    assert {(p.requires_grad, p.dtype) for p in model.parameters()} == {(False, torch.bfloat16), (True, torch.float32)}
    with torch.autocast("cpu", torch.bfloat16):
        assert task.loss(model, task.collate([task.datasets()["train"][0]])).value.isfinite()


@torch.no_grad()
def test_an_answer_depends_on_neither_the_form_nor_the_neighbours_of_its_prompt(tmp_path, decoder):
    task = lm_task(tmp_path, write_records(tmp_path / "a.jsonl", CHATS[:4]), decoder, max_new_tokens=5)
    model, prompts = task.model().eval(), [record["messages"][0]["content"] for record in CHATS[:4]]
    (tmp_path / "a.txt").write_text("\n".join(prompts))
    alone = [task.predict(model, pa.table({"prompt": [prompt]}))[0] for prompt in prompts]
    assert len(set(alone)) > 1
    for rows in (*task.read(tmp_path / "a.jsonl"), *task.read(tmp_path / "a.txt"), pa.Table.from_pylist(CHATS[:4])):
        assert task.predict(model, rows) == alone
    assert len(task.predict(model, pa.table({"prompt": ["a" + " a" * 54, "a"]}))) == 2
    with pytest.raises(UserError, match=r"Row 1 has \d+ tokens; the model takes 63"):
        task.predict(model, pa.table({"prompt": ["a " * 99]}))


@pytest.mark.parametrize(("name", "content"), [("a.txt", '{"text": "we fine"}\n'), ("a.csv", "ID,Text\n1,we fine\n")])
def test_records_are_read_whatever_the_files_name_and_the_columns_case(tmp_path, decoder, name, content):
    (tmp_path / name).write_text(content)
    assert learned_text(lm_task(tmp_path, tmp_path / name, decoder), decoder) == " fine<end>"


@pytest.mark.parametrize(
    ("name", "content"), [("a.txt.bz2", "Łódź\n"), ("a.jsonl", '{"text": "Łódź\\n"}'), ("a.csv", "text\nŁódź\n")]
)
def test_a_corpus_is_read_in_the_given_encoding(tmp_path, decoder, name, content):
    tokens = []
    for encoding, values in (("utf-8", {}), ("cp1250", {"encoding": "cp1250"})):
        (file := tmp_path / encoding / name).parent.mkdir()
        file.write_bytes(bz2.compress(content.encode(encoding), 6) if "bz2" in name else content.encode(encoding))
        task = lm_task(file.parent, file, decoder, **values)
        tokens.append(task.collate([task.datasets()["train"][0]])["input_ids"].tolist())
        assert next(task.read(file))[0][0].as_py().strip() == "Łódź"
    assert tokens[0] == tokens[1]


def test_a_warm_start_follows_a_new_length_new_chats_and_a_new_rank(tmp_path, decoder):
    (tmp_path / "a.txt").write_text(TEXT)
    first = lm_task(tmp_path, tmp_path / "a.txt", decoder, lora_rank=2, max_length=8)
    write_model(tmp_path / "first", first, model := first.model(), model.state_dict(), {}, True)
    task = lm_task(tmp_path, write_records(tmp_path / "a.jsonl", CHATS), decoder, lora_rank=4, max_length=64)
    task.folder = tmp_path / "first"
    task.state = warm_state(task, Channel("init_from", task.folder))
    assert task.collate([task.datasets()["train"][0]])["input_ids"].numel() > 8
    task.export(task.model(), tmp_path / "second")
    assert AutoTokenizer.from_pretrained(tmp_path / "second").chat_template
    adapter = json.loads((tmp_path / "second/adapter/adapter_config.json").read_text())
    assert adapter["base_model_name_or_path"] == str(task.folder)
