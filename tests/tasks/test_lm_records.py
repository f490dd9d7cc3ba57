"""Which part of a record is learned, field by field, and under real models' chat templates."""

import json
import re
from importlib.metadata import distribution

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import GenerationConfig, PreTrainedTokenizerFast

from support.jobs import wellcar
from support.media import prepared, tiny_decoder, write_records
from wellcar import Channel, UserError, load
from wellcar.tasks.lm import fields
from wellcar.tasks.lm.encoding import encode
from wellcar.tasks.lm.reader import Reader

SIMPLE = (
    "{% if tools %}<|tools|>{{ tools[0].function.name }}{% endif %}"
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
ASKED = "<|user|>Q<|end|><|assistant|>«A<|end|>»"
FUNCTION = {"name": "tide", "description": "The tide.", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALLED = '<|tools|>tide<|user|>Q<|end|><|assistant|>«tide{"port": "Hull"}<|end|>»'


def user(text):
    return {"role": "user", "content": text}


def reply(text, **more):
    return {"role": "assistant", "content": text, **more}


def calling(arguments):
    call = {"id": "call12345", "type": "function", "function": {"name": "tide", "arguments": arguments}}
    return reply("", tool_calls=[call])


def tokenizer_of(template):
    """Single bytes, and the template's own marks."""
    core = Tokenizer(models.BPE({byte: n for n, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>", *sorted(set(re.findall(r"<\|\w+\|>|<\w+_of_turn>", template or "")))])
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", core.token_to_id("<s>"))])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template)


def real(name):
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()


@pytest.fixture
def read(tmp_path):
    """Each sequence as text, with what is learned between « and »."""

    def read(*records, template=SIMPLE, names="", kind="jsonl", earlier=False):
        tokenizer, file = tokenizer_of(template), tmp_path / f"a.{kind}"
        if kind == "parquet":
            pq.write_table(pa.Table.from_pylist(records), file)
        else:
            write_records(file, records)
        texts = []
        for tokens in encode(Channel("train", file), Reader(tokenizer, fields.parse(names), earlier), 9999, None):
            runs = np.split(tokens, np.flatnonzero(np.diff(tokens >= 0)) + 1)
            texts.append("".join(f"«{tokenizer.decode(r)}»" if r[0] >= 0 else tokenizer.decode(~r) for r in runs))
        return texts

    return read


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("record", "names", "expected"),
    [
        ({"messages": [user([{"type": "text", "text": "Q"}]), reply([{"type": "text", "text": "A"}])]}, "", ASKED),
        ({"messages": [user("Q"), reply(None, refusal="A")]}, "", ASKED),
        ({"Messages": json.dumps([user("Q"), reply("A")])}, "", ASKED),
        ({"prompt": [user("Q")], "completion": [reply("A")], "label": True}, "", ASKED),
        ({"prompt": "Q", "completion": [user("Q"), reply("A")]}, "", ASKED),
        ({"instruction": "Q", "context": "", "response": "A", "category": "open_qa"}, "", ASKED),
        ({"instruction": "Q", "context": "C", "response": "A"}, "", ASKED.replace("Q", "Q\n\nC")),
        ({"instruction": "Q", "output": "A", "text": "Q A"}, "", ASKED),
        ({"instruction": "Q", "input": np.nan, "output": "A", "system": np.nan, "weight": np.nan}, "", ASKED),
        ({"instruction": "Q", "output": "A", "weight": "1.00E+00"}, "", ASKED),
        ({"instruction": "Q", "output": "A", "system": "S"}, "", "<|system|>S<|end|>" + ASKED),
        ({"instruction": "Q", "output": "A", "history": [["Q", "A"]]}, "", ASKED * 2),
        (
            {"prompt": [user("Q"), reply("B"), user("Q")], "completion": [reply("A")]},
            "",
            "<|user|>Q<|end|><|assistant|>B<|end|>" + ASKED,
        ),
        ({"question": "Q", "answer": "A"}, "instruction=question,output=answer", ASKED),
        ({"instruction": "Q", "output": "B", "corrected": "A"}, "completion=corrected", ASKED),
        ({"messages": [user("Q"), reply("B")], "q": "Q", "a": "A"}, "instruction=q,output=a", ASKED),
        ({"messages": [user("Q"), reply("A")], "input": "Q", "loss": 2.31}, "", ASKED),
        ({"prompt": "Q", "completion": "A", "system": ""}, "", ASKED),
        ({"prompt": "Q: ", "completion": "A"}, "", "«<s>»Q:« A</s>»"),
        ({"prompt": [user("Q")], "chosen": [reply("A")], "label": 0}, "completion=chosen,label=", ASKED),
        (
            {"turns": [{"speaker": "Customer", "text": "Q"}, {"speaker": "agent", "text": "A"}]},
            "messages=turns,role=speaker,content=text,user=customer,assistant=agent",
            ASKED,
        ),
        (
            {
                "conversations": [
                    {"from": "human", "value": "Q"},
                    {"from": "function_call", "value": '{"name": "tide", "arguments": {"port": "Hull"}}'},
                ],
                "tools": json.dumps([FUNCTION]),
            },
            "",
            CALLED,
        ),
        ({"messages": [user("Q"), calling({"port": "Hull"})], "tools": json.dumps(TOOLS)}, "", CALLED),
        ({"messages": [user("Q"), calling('{"port": "Hull"}')], "tools": json.dumps(TOOLS)}, "", CALLED),
        ({"prompt": "Q", "completion": "A"}, "", "«<s>»Q«A</s>»"),
        ({"text": "A", "label": 0}, "", "«<s>A</s>»"),
        ({"text": "<s>A</s>"}, "", "«<s>A</s>»"),
    ],
)
def test_each_layout_gives_its_text_and_its_learned_part(read, record, names, expected, kind):
    assert read(record, names=names, kind=kind) == [expected]


@pytest.mark.parametrize("flag", [{"weight": 0}, {"train": False}, {"training": False}, {"loss": 0}, {"masked": True}])
def test_a_reply_that_is_flagged_is_read_but_not_learned(read, flag):
    found = read({"messages": [user("Q"), reply("B", **flag), user("Q"), reply("A")]})
    assert found == ["<|user|>Q<|end|><|assistant|>B<|end|>" + ASKED]


@pytest.mark.parametrize(
    "mark", [{"label": False}, {"kto_tag": False}, {"weight": 0}, {"weight": "0.00"}, {"train": False}]
)
def test_a_record_that_is_marked_as_bad_is_left_out_and_counted(read, capsys, mark):
    assert read({"instruction": "Q", "output": "B", **mark}, {"instruction": "Q", "output": "A"}) == [ASKED]
    assert "1 records are left out" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("more", "named"),
    [
        ({"label": 0}, "`label`"),
        ({"label": -1.0}, "`label`"),
        ({"weight": 0.5}, "`weight`"),
        ({"context": "C"}, "`context`"),
        ({"thinking": "T"}, "`thinking`"),
        ({"chosen": "A", "rejected": "B"}, "`chosen`"),
        ({"completion_mask": [0, 1]}, "`completion_mask`"),
        ({"images": ["a.png"]}, "`images`"),
        ({"chat_template_kwargs": {"tokenize": True}}, "'tokenize'"),
        ({"messages": [user([{"type": "image_url"}]), reply("A")]}, "'image_url'"),
        ({"messages": [user("Q"), reply("A", reasoning_content="R")]}, "`reasoning_content`"),
        ({"messages": [user("Q"), calling("{port")]}, "`arguments`"),
        ({"messages": [user("Q") | {"weight": 1}, reply("A")]}, "`weight`"),
        ({"messages": [{"role": "agent", "content": "Q"}, reply("A")]}, "'agent'"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(read, more, named):
    with pytest.raises(UserError, match=f"line 1: .*{named}"):
        read({"messages": [user("Q"), reply("A")], **more})


def test_a_reply_that_pandas_left_empty_is_not_learned_as_nan(read):
    with pytest.raises(UserError, match=r"line 1: .*no assistant message"):
        read({"instruction": "Q", "output": np.nan})


@pytest.mark.parametrize(("more", "named"), [({"tools": TOOLS}, "`tools`"), ({}, "`tool_calls`")])
def test_tools_are_refused_if_the_template_would_leave_them_out(read, more, named):
    with pytest.raises(UserError, match=named):
        read({"messages": [user("Q"), calling({})], **more}, template=None)


def test_a_call_that_the_template_leaves_out_is_refused_though_the_reply_names_the_tool(read):
    record = {"messages": [user("Q"), calling({}) | {"content": "I will ask tide."}]}
    assert read(record) == ["<|user|>Q<|end|><|assistant|>«I will ask tide.tide{}<|end|>»"]
    with pytest.raises(UserError, match="`tool_calls`"):
        read(record, template=None)


def test_an_answer_beside_a_document_is_refused_unless_the_document_holds_it(read):
    assert read({"text": "Q A", "output": "A"}) == ["«<s>Q A</s>»"]
    with pytest.raises(UserError, match="`completion`, but there is no `prompt`"):
        read({"text": "Q", "summary": "A"}, names="completion=summary")


def test_a_mix_of_chats_and_bare_completions_draws_a_warning(read, capsys):
    read({"prompt": "Q", "completion": "A"}, {"prompt": "Q", "completion": "A", "system": "S"})
    assert "Some records are written as chats" in capsys.readouterr().err


def test_a_prompts_last_space_is_left_to_the_model_as_it_was_in_training():
    tokenizer = tokenizer_of(None)
    for earlier, text, end in ((False, "<s>Q:", " "), (True, "<s>Q: ", "")):
        tokens, repeated = Reader(tokenizer, as_earlier=earlier).prompt_tokens({"prompt": "Q: "}, False)
        assert (tokenizer.decode(tokens), repeated) == (text, end)


def test_text_that_is_templated_already_gets_no_second_end_and_a_warning(read, capsys):
    text = "<s><|user|>Q<|end|><|assistant|>A<|end|>"
    assert read({"text": text}) == [f"«{text}»"]
    assert "templated already" in capsys.readouterr().err


def test_a_job_that_began_earlier_reads_as_it_did(read):
    assert read({"messages": [user("Q"), reply("A", weight=0)], "label": False}, earlier=True) == [ASKED]


@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("qwen2_5", "<|im_end|>"),
        ("qwen3", "<|im_end|>"),
        ("llama3_2", "<|eot_id|>"),
        ("gptoss", "<|return|>"),
        ("glm4moe", "<|user|>"),
        ("inkling", "<|content_model_end_sampling|>"),
    ],
)
def test_a_tool_call_and_its_answer_are_learned_as_a_real_template_writes_them(read, name, end):
    def messages(arguments):
        result = {"role": "tool", "content": "RESULT", "name": "tide", "tool_call_id": "call12345"}
        return [user("QUESTION"), calling(arguments), result, reply("ANSWER")]

    (found,) = read({"messages": messages('{"port": "Hull"}'), "tools": TOOLS}, template=real(name))
    tokenizer = tokenizer_of(real(name))
    written = tokenizer.apply_chat_template(messages({"port": "Hull"}), tools=TOOLS, tokenize=False)
    # GLM's template ends no reply.
    assert re.sub("[«»]", "", found) == written + end * (name == "glm4moe")
    call, answer = re.findall("«(.*?)»", found, re.DOTALL)
    assert "Hull" in call and "ANSWER" in answer and answer.rstrip().endswith(end)
    assert not re.search("QUESTION|RESULT", call + answer)
    assert Reader(tokenizer).template.turn_ends[0] == end


def test_reasoning_that_a_later_turn_would_drop_is_learned_once(read):
    messages = [user("Q"), reply("A", reasoning_content="R"), user("P"), reply("B", thinking="S")]
    found = read({"messages": messages}, template=real("qwen3"))
    assert [re.findall("«(.*?)»", text, re.DOTALL) for text in found] == [
        ["<think>\nR\n</think>\n\nA<|im_end|>\n"],
        ["<think>\nS\n</think>\n\nB<|im_end|>\n"],
    ]


@pytest.mark.parametrize(
    ("names", "message"),
    [("question=instruction", "reads no field 'question'"), ("instruction=qestion", "'qestion'.*have 'question'")],
)
def test_a_mistyped_mapping_is_refused(tmp_path, names, message):
    data = write_records(tmp_path / "a.jsonl", [{"question": "Q", "output": "A"}])
    with pytest.raises(UserError, match=message):
        prepared("lm", tmp_path, {"train": data}, model=tiny_decoder(tmp_path / "base"), record_fields=names)


def test_a_base_model_stops_at_the_end_of_its_turn_and_the_report_shows_it(tmp_path):
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}<turn>{% endfor %}"
    base = tiny_decoder(tmp_path / "base", template=template + "{% if add_generation_prompt %}assistant:{% endif %}")
    data = write_records(tmp_path / "a.jsonl", [{"question": "we saw", "answer": "<b>fine"}])
    job = {"train": data, "test": data, "model": base, "record_fields": "instruction=question,output=answer"}
    wellcar(cwd=tmp_path, output_dir="out", trackers="none", validation_fraction=0, epochs=80, lr=0.01, **job)
    assert list(load(tmp_path / "out/model").predict([{"question": "we saw"}])["prediction"]) == ["<b>fine"]
    assert GenerationConfig.from_pretrained(tmp_path / "out/model").eos_token_id == [0, 1]
    page = (tmp_path / "out/report.html").read_text()
    assert "Generations: test" in page and "<b>fine" not in page
    assert page.count("&lt;b&gt;fine&lt;turn&gt;") == 3, "the example, the generation, and the data beside it"
