"""Quantities and lists of labels from text, and the problems that the task refuses."""

import csv
import json

import numpy as np
import pytest
import torch

import wellcar
from support.jobs import read_json
from support.jobs import wellcar as train
from support.media import FILLER, prepared, reviews, tiny_decoder, tiny_encoder, write_records
from support.saved_models import frame, run, save_untrained, warm_start
from wellcar.base.errors import UserError
from wellcar.engine.review import Scored
from wellcar.tasks.text import label_scores

WORDS = {"billing": "awful", "bug": "broken", "login": "dull"}
TEXTS = [text for text, _ in reviews(60)]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return str(tiny_encoder(tmp_path_factory.mktemp("encoder"), num_attention_heads=8, initializer_range=0.1))


def table(path, labels, texts=TEXTS):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("text", "y"), *zip(texts, labels, strict=False)])
    return path


def fitted(tmp_path, encoder, labels, **values):
    return prepared("text", tmp_path, {"train": table(tmp_path / "a.csv", labels)}, model=encoder, target="y", **values)


def label_sets(task, name="train"):
    dataset, names = task.datasets()[name], [*task.state["classes"], "?"]
    flags = task.collate([dataset[row] for row in range(len(dataset))])["label"]
    return [{names[at] for at in np.flatnonzero(row)} for row in flags]


def tickets(count, seed):
    """Texts, and their labels in any order."""
    random = np.random.default_rng(seed)
    labels = [random.permutation(list(WORDS))[: random.integers(3)].tolist() for _ in range(count)]
    words = ([*random.choice(FILLER, 6), *map(WORDS.get, some)] for some in labels)
    return [" ".join(random.permutation(some)).capitalize() for some in words], labels


@pytest.mark.parametrize(
    ("labels", "values", "problem"),
    [
        ([n % 26 / 5 for n in range(60)], {}, "regression"),
        (["1,5", "5,1", "2,5", "5,2", "1,2"] * 4, {}, "regression"),
        (["1,000,000", "2,500,500", "7,000,000,000", "3,000"], {}, "regression"),
        ([1, 2, 3, 4, 5] * 4, {}, "classification"),
        ([1, 2, 3, 4, 5] * 4, {"problem": "regression"}, "regression"),
        (["Paris, France", "Lyon, France", "Rome, Italy"] * 4, {}, "classification"),
        (["Home|Kitchen", "Home|Garden", "Home", "Toys|Cars"] * 4, {}, "classification"),
        (["[deleted]", "spam", "ham"] * 4, {}, "classification"),
        (["a|b", "b|a", "a"] * 4, {"problem": "classification"}, "classification"),
        (["2,14", "14", "1,2,14", "2"] * 4, {}, "multi_label"),
    ],
)
def test_the_problem_is_told_from_the_labels(tmp_path, encoder, labels, values, problem):
    state = fitted(tmp_path, encoder, labels, **values).state
    assert state["problem"] == problem
    assert ("model_format" in state) == (problem != "classification")


@pytest.mark.parametrize(
    ("labels", "advice"),
    [
        (["toxic", "toxic|obscene", "toxic|insult"], "--problem multi_label"),
        (["billing bug", "bug billing", "bug"], "--label_separator space"),
        ([0.3, 1.5, 2.2, 3.7, "unrated"], "it has 'unrated' among its amounts"),
    ],
)
def test_classes_that_may_be_another_problem_come_with_advice(tmp_path, encoder, capsys, labels, advice):
    assert fitted(tmp_path, encoder, labels * 4).state["problem"] == "classification"
    assert advice in capsys.readouterr().err


def test_a_quantity_is_exported_in_32_bits_whatever_the_base(tmp_path):
    base = str(tiny_encoder(tmp_path / "base"))
    config = tmp_path / "base" / "config.json"
    config.write_text(json.dumps(read_json(config) | {"dtype": "bfloat16"}))
    for name, labels, dtype in (("a", [1000.5, 1001.5, 1002.5], torch.float32), ("b", "xyz", torch.bfloat16)):
        (tmp_path / name).mkdir()
        assert fitted(tmp_path / name, base, list(labels) * 4).export_type() == dtype


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["0|1", "1 | 0|1", "1", "", "NA"], {}),
        (["0;1", "1;0", "1.0", "", "NA"], {}),
        (["0 1", "1 0", "1", "", "NA"], {"label_separator": "space"}),
        (['["0", "1"]', "['1', '0']", "['1']", "[]", ""], {}),
        (["['0' '1']", "{1,0}", "[1]", "set()", "null"], {}),
        (["[1, 1]", "[1.0, 1.0]", "[0, 1]", "[0, 0]", ""], {}),
    ],
)
def test_lists_of_labels_are_sets_however_they_are_written(tmp_path, encoder, cells, values):
    task = fitted(tmp_path, encoder, cells, validation_fraction=0, **values)
    assert label_sets(task) == [{"0", "1"}, {"0", "1"}, {"1"}, set()]


@pytest.mark.parametrize(
    ("target", "values", "message"),
    [
        (lambda words: [len(word) % 3 for word in words], {}, "token tagging"),
        (lambda words: [len(word) % 3 for word in words], {"problem": "multi_label"}, "token tagging"),
        (lambda words: " ".join(["B-PER", *["O"] * len(words)][:-1]), {}, "token tagging"),
        (lambda words: "B-PER" if len(words) % 2 else "O", {}, "token tagging"),
        (lambda words: [{"start": 0, "end": len(words)}], {}, "span tagging"),
        (lambda words: " ".join(words[:5]), {}, "sequence-to-sequence"),
        (lambda words: [len(words) / 7, 0.5], {}, "lists of amounts"),
    ],
)
def test_other_problems_are_refused_by_name(tmp_path, encoder, target, values, message):
    data = write_records(tmp_path / "a.jsonl", [{"text": text, "y": target(text.split())} for text in TEXTS])
    with pytest.raises(UserError, match=f"{message}.*Tasks and scripts"):
        prepared("text", tmp_path, {"train": data}, model=encoder, target="y", **values)


@pytest.mark.parametrize(
    ("labels", "values", "message"),
    [
        ([0.5, 1.5, 2.5], {"threshold": 0.3}, "predicts a quantity"),
        ([0.5, 1.5, 2.5], {"label_smoothing": 0.1}, "label_smoothing is for classes"),
        ([0.5, "high", 2.5], {"problem": "regression"}, "line 3.*'high'"),
        (["a|b", "b|a"], {"positive_class": "a"}, "holds lists"),
        (["a|b", "b|a"], {"class_weight": "c:2"}, "'c', which is not a class"),
    ],
)
def test_what_does_not_suit_the_problem_is_refused(tmp_path, encoder, labels, values, message):
    with pytest.raises(UserError, match=message):
        fitted(tmp_path, encoder, labels, **values).model()


def test_label_scores_agree_with_scikit_learn_and_count_unseen_labels_as_missed():
    from sklearn.metrics import accuracy_score, f1_score

    torch.manual_seed(0)
    logits, true = torch.randn(50, 4), torch.rand(50, 5) < 0.3
    guessed = np.pad(logits.sigmoid().numpy() >= 0.7, ((0, 0), (0, 1)))
    found = {
        name: score(logits, true) for name, score in label_scores.metrics(np.array([0.1, 0.4, 0.2, 0.1]), 0.7).items()
    }
    assert found["micro_f1"] == pytest.approx(f1_score(true, guessed, average="micro"))
    assert found["macro_f1"] == pytest.approx(f1_score(true, guessed, average="macro"))
    assert found["accuracy"] == pytest.approx(accuracy_score(true, guessed))
    assert found["baseline_micro_f1"] == pytest.approx(f1_score(true, [[0, 1, 0, 0, 0]] * 50, average="micro"))


@pytest.mark.parametrize(("skill", "shift", "warned"), [(3, 0, False), (0, 0, True), (0, 9, True), (3, -20, True)])
def test_labels_no_better_than_the_baseline_draw_a_warning(capsys, skill, shift, warned):
    torch.manual_seed(0)
    true = torch.rand(200, 5) < torch.tensor([0.4, 0.2, 0.2, 0.1, 0])
    logits = torch.randn(200, 4) + skill * (true[:, :-1].float() - 0.5) + shift
    scored = Scored("test", None, logits, true, {}, None, lambda: True)
    list(
        label_scores.of_labels(
            "abcd", np.array([0.7, 0.25, 0.25, 0.1]), 0.5, scored, lambda rows: ([], [[]] * len(rows))
        )
    )
    assert ("baseline" in capsys.readouterr().err) == warned


def test_balanced_weights_make_a_labels_rows_count_as_much_as_the_others(tmp_path, encoder):
    task = fitted(tmp_path, encoder, ["a|b", "b|a", *["b"] * 58], class_weight="balanced", validation_fraction=0)
    model, dataset = task.model(), task.datasets()["train"]
    torch.nn.init.zeros_(model.classifier.weight)
    loss = task.loss(model, task.collate([dataset[row] for row in range(60)]))
    pull = torch.autograd.grad(loss.value, loss.output)[0][:, 0]
    assert -pull[:2].sum() / pull[2:].sum() == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize(
    ("train_texts", "test_texts", "warned"),
    [
        (TEXTS[:40], TEXTS[40:], []),
        (TEXTS[:30] + ["Thanks!"] * 20, TEXTS[40:55] + ["Thanks!"] * 10, []),
        (TEXTS[:50], [text.upper() for text in TEXTS[44:]], ["test"]),
        (TEXTS[:40] * 3, TEXTS[40:], ["validation"]),
    ],
)
def test_shared_texts_draw_a_warning_unless_they_repeat_by_nature(
    tmp_path, encoder, capsys, train_texts, test_texts, warned
):
    texts = {"train": train_texts, "test": test_texts}
    channels = {name: table(tmp_path / f"{name}.csv", "ab" * 60, some) for name, some in texts.items()}
    task = prepared("text", tmp_path, channels, model=encoder, target="y")
    list(task.wellcar_describe(task.datasets()))
    said = capsys.readouterr().err
    assert [name for name in ("validation", "test") if f"{name} texts are also in training" in said] == warned


def test_a_warm_start_keeps_the_labels_and_their_separator(tmp_path, encoder):
    first = table(tmp_path / "a.csv", ["b/c, d", "c, d/b"] * 4)
    saved = save_untrained("text", tmp_path, first, model=encoder, target="y", label_separator="/")
    later = table(tmp_path / "b.csv", ["a", "c, d"] * 4)
    task, weights = warm_start("text", saved, later, tmp_path / "warm", validation_fraction=0)
    assert task.state["classes"] == ["b", "c, d", "a"]
    assert label_sets(task) == [{"a"}, {"c, d"}] * 4
    for name in ("classifier.weight", "classifier.bias"):
        assert torch.equal(weights[name][:2], torch.load(saved / "model.pth")[name])


def test_a_warm_start_keeps_the_quantitys_scale(tmp_path, encoder):
    saved = save_untrained("text", tmp_path, table(tmp_path / "a.csv", [10.5, 20, 29.5]), model=encoder, target="y")
    later = table(tmp_path / "b.csv", [1, 3] * 4)
    task, weights = warm_start("text", saved, later, tmp_path / "warm")
    assert (task.state["target_mean"], task.state["data"]["target_mean"]) == (20, 2)
    torch.testing.assert_close(weights, torch.load(saved / "model.pth"))
    with pytest.raises(UserError, match="trained for regression"):
        warm_start("text", saved, later, tmp_path / "other", problem="classification")
    afresh = fitted(tmp_path, saved, [0.5, 1.5, 2.5])
    assert afresh.model().classifier.bias.item() == 0


def test_a_model_of_the_first_release_stays_a_classifier(tmp_path, encoder):
    data = table(tmp_path / "a.csv", [0.5, 1.5, 2.5] * 4)
    saved = save_untrained("text", tmp_path, data, model=encoder, target="y", problem="classification")
    description = read_json(saved / "model.json")
    del description["preprocessing"]["problem"], description["settings"]["problem"]
    (saved / "model.json").write_text(json.dumps(description))
    assert wellcar.load(saved).predict(TEXTS[:1])["prediction"][0] in ("0.5", "1.5", "2.5")
    assert warm_start("text", saved, data, tmp_path / "warm")[0].state["classes"] == ["0.5", "1.5", "2.5"]


def test_a_head_that_cannot_hold_the_mean_is_pointed_out(tmp_path, capsys):
    model = str(tiny_decoder(tmp_path / "base"))
    save_untrained("text", tmp_path, table(tmp_path / "a.csv", [10.5, 20, 29.5]), model=model, target="y")
    assert "and add 20 to get" in capsys.readouterr().err


def job(folder, encoder, write):
    """Returns what it said, its scores, the report's sections by title, and the test texts and labels."""
    for seed, (name, count) in enumerate({"train": 400, "test": 40}.items()):
        texts, labels = tickets(count, seed)
        table(folder / f"{name}.csv", map(write, labels), texts)
    data = {"train": folder / "train.csv", "test": folder / "test.csv", "target": "y"}
    said = train(
        cwd=folder, output_dir=folder / "out", model=encoder, trackers="none", epochs=12, lr=0.005, **data
    ).stderr
    notes = map(json.loads, (folder / "out/journal.jsonl").read_text().splitlines())
    shown = {part["title"]: part for note in notes if note["kind"] == "sections" for part in note["sections"]}
    return said, read_json(folder / "out/metrics.json"), shown, texts, labels


@torch.no_grad()
def plain_logits(saved, texts):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    inputs = AutoTokenizer.from_pretrained(saved)(texts, padding=True, return_tensors="pt")
    return AutoModelForSequenceClassification.from_pretrained(saved)(**inputs).logits


def test_a_quantity_is_learned_and_comes_back_in_its_own_units(tmp_path, encoder, capsys):
    def price(labels):
        return 5000.5 + 100 * ("bug" in labels) + 300 * ("login" in labels)

    said, metrics, shown, texts, labels = job(tmp_path, encoder, price)
    saved, true = tmp_path / "out/model", np.array(list(map(price, labels)))
    predicted = frame(run(capsys, "predict", saved, tmp_path / "test.csv").out)["prediction"]
    assert "warning" not in said.lower()
    assert metrics["test_r2"] > 0.9
    assert np.sqrt(np.mean((predicted - true) ** 2)) == pytest.approx(metrics["test_rmse"], 1e-3)
    np.testing.assert_allclose(plain_logits(saved, texts)[:, 0], predicted, 1e-5)
    worst = np.abs(predicted - true).argmax()
    assert shown["The worst rows: test"]["rows"][0] == pytest.approx([true[worst], predicted[worst], texts[worst]])
    assert wellcar.load(saved).predict([]).columns.tolist() == ["prediction"]
    assert '"double"' in (saved / "MLmodel").read_text()


def test_several_labels_are_learned_and_follow_the_threshold(tmp_path, encoder, capsys):
    said, metrics, shown, texts, labels = job(tmp_path, encoder, "|".join)
    saved, test = tmp_path / "out/model", tmp_path / "test.csv"
    predicted = frame(run(capsys, "predict", saved, test).out).fillna("")
    assert "warning" not in said.lower()
    assert metrics["test_micro_f1"] > 0.9
    right = predicted["prediction"] == ["|".join(sorted(some)) for some in labels]
    assert right.mean() == pytest.approx(metrics["test_accuracy"])
    np.testing.assert_allclose(plain_logits(saved, texts).sigmoid(), predicted.iloc[:, 1:], atol=1e-5)
    sizes = [[label, sum(label in some for some in labels)] for label in WORDS]
    assert [row[:2] for row in shown["Each label: test"]["rows"]] == sizes
    assert ["Problem", "multi_label"] in shown["Columns"]["rows"]
    eager = frame(run(capsys, "predict", saved, test, "--threshold", "1e-9").out)
    assert set(eager["prediction"]) == {"billing|bug|login"}
    run(capsys, "evaluate", saved, "--test", test, "--threshold", "1e-9", "--output_dir", tmp_path)
    assert read_json(tmp_path / "metrics.json")["test_accuracy"] == 0
