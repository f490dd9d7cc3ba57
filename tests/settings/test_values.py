import pytest

from wellcar import Settings, UserError
from wellcar.settings.arguments import parse_arguments
from wellcar.settings.values import validate


class Own(Settings):
    layers: tuple[int, ...] = (8,)
    columns: list[str] | None = None
    limit: int | None = 5
    api_key: int = 0


def read(*argv):
    return validate(Own, parse_arguments(argv).values)


@pytest.mark.parametrize("argv", [["--batch-size", "8"], ["--batch_size", "8"], ["--batch_size=8"], ["--Batch-Size=8"]])
def test_every_spelling_of_a_flag_is_one_setting(argv):
    assert read("--batch_size", "4", *argv).batch_size == 8


@pytest.mark.parametrize(
    ("argv", "expected"),
    [
        (["--compile"], True),
        (["--compile", "--lr", "1"], True),
        (["--compile", "True"], True),
        (["--compile=false"], False),
        (["--compile", "no"], False),
        (["--no-compile"], False),
    ],
)
def test_a_boolean_stands_alone_or_takes_a_value(argv, expected):
    assert read(*argv).compile is expected


@pytest.mark.parametrize("text", ["007", "1.10", "1e3", "True", "[a]", "it's", "-1"])
def test_text_stays_as_it_was_typed(text):
    assert read("--target", text).target == text


def test_lists_are_literals_or_commas():
    assert read("--layers", "4,2").layers == read("--layers", "[4, 2]").layers == (4, 2)
    assert read("--layers", "4").layers == (4,)
    assert read("--columns", "1.10,2").columns == ["1.10", "2"]
    assert read("--columns", "['a b', 3]").columns == ["a b", "3"]


def test_null_clears_an_optional_value_and_leaves_others_at_their_default():
    settings = read("--limit", "None", "--epochs", "null", "--trackers", "none")
    assert (settings.limit, settings.epochs, settings.trackers) == (None, 10, ["none"])


def test_times_take_units():
    assert read("--stall_timeout", "1.5h", "--peer_timeout", "20").stall_timeout == 5400


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--epoch", "3"], "Unknown setting 'epoch'. Did you mean 'epochs'?"),
        (["--learning-rate", "3"], "Did you mean 'lr'?"),
        (["--epochs", "three"], "Setting epochs cannot be 'three': it should be a valid integer"),
        (["--epochs", "2.5"], "Setting epochs cannot be 2.5"),
        (["--epochs", "True"], "Setting epochs cannot be 'True'"),
        (["--epochs"], "Setting epochs needs a value"),
        (["--lr", "nan"], "Setting lr cannot be"),
        (["--optimizer", "lion"], "'adamw'"),
        (["--checkpoint_every", "soon"], "such as 30s"),
        (["epochs=3"], "write --epochs=VALUE"),
        (["--target", "two", "words"], "Quote a value that has spaces"),
        (["--channel", "extra"], "NAME=PATH"),
    ],
)
def test_a_bad_setting_says_what_to_do(argv, message):
    with pytest.raises(UserError) as caught:
        read(*argv)
    assert message in str(caught.value)


def test_a_bad_secret_is_not_quoted():
    with pytest.raises(UserError) as caught:
        read("--api_key", "correct-horse")
    assert "api_key" in str(caught.value)
    assert "correct-horse" not in str(caught.value)
