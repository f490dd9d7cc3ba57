import pytest

from wellcar import Settings
from wellcar.base import secrets


@pytest.mark.parametrize(
    "name", ["hf_token", "WANDB_API_KEY", "dbPassword", "client-secret", "aws_access_key", "apikey"]
)
def test_secret_names(name):
    assert secrets.is_secret(name)


@pytest.mark.parametrize("name", ["max_tokens", "tokenizer", "pad_token", "split_key", "keep_checkpoints", "monkey"])
def test_ordinary_names(name):
    assert not secrets.is_secret(name)


def test_nested_values_and_addresses_are_hidden():
    values = {"db": {"password": "p", "host": "h"}, "uri": "https://me:p%40ss@host/x?sig=abc&b=1"}
    assert secrets.redact(values) == {
        "db": {"password": "[hidden]", "host": "h"},
        "uri": "https://[hidden]@host/x?sig=[hidden]&b=1",
    }


def test_a_remembered_value_is_found_in_any_text():
    secrets.remember({"my_token": '"quoted-by-the-sdk"', "extra": "{'db_password': 'inside-a-repr'}"})
    assert secrets.scrub("401 for quoted-by-the-sdk, inside-a-repr") == "401 for [hidden], [hidden]"


def test_printing_the_settings_shows_no_secret():
    class Own(Settings):
        hub_token: str = ""

    assert "never-shown" not in f"{Own(hub_token='never-shown')} {Own(hub_token='never-shown')!r}"
