"""Loading any `sendledger.toml` raises no exception other than `InvalidConfig`. No engine is started."""

import json
from contextlib import suppress
from inspect import signature

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sendledger import InvalidConfig, Messages
from sendledger.adapters.registry import list_adapter_types, load_adapter
from sendledger.domain.options import ChannelOptions
from sendledger.messages.config import Config
from tests.system.fuzz.settings import fuzz_settings

VALID_CONFIG = b"""database = "sqlite:///ledger.db"
lease = 15
webhooks = "127.0.0.1:0"
[channels.tg]
type = "telegram"
token = "1:a"
api_url = "http://127.0.0.1:1"
on_unknown = { reply = "resend" }
[channels.qa]
type = "qa"
text_limit = 100
"""
STRINGS = ["", " ", "\0", "1:a", "9" * 5000 + ":a", "${NOT_SET_ANYWHERE}", "${", "nan", "²", "a:b", "a:" + "9" * 5000]
STRINGS += ["http://127.0.0.1:1", "http://[", "http://a:b", "http://é..", "sqlite://", "sqlite:///\0", "sqlite+x:///a"]
STRINGS += ["sqlite:///a?timeout=x", "sqlite://a:b/c", "sqlite:///~nobody-here/a", "postgresql://a:b", "x://", "hold"]
LITERALS = ["true", "0", "-1", "1e400", "nan", "-inf", "9" * 30, "9" * 5000, "2020-01-01", "07:32:00", "[" * 2000]
strings = (st.sampled_from(STRINGS) | st.text(st.characters(codec="utf-8", exclude_characters="/"), max_size=8)).map(
    lambda text: json.dumps(text, ensure_ascii=False)
)
values = st.recursive(
    strings | st.sampled_from(LITERALS),
    lambda inner: (
        st.lists(inner, max_size=2).map(lambda items: f"[{', '.join(items)}]")
        | st.builds("{{ {} = {} }}".format, strings, inner)
    ),
    max_leaves=3,
)


@pytest.fixture
def load_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load_config(content):
        (path := tmp_path / "sendledger.toml").write_bytes(content)
        with suppress(InvalidConfig):
            return Messages.from_config(path)

    return load_config


def format_table(settings):
    return "".join(f"{name} = {value}\n" for name, value in settings.items()).encode()


def test_base_config_is_valid(load_config):
    assert load_config(VALID_CONFIG).channels.keys() == {"tg", "qa"}


@fuzz_settings(50)
@given(
    offset=st.integers(0, len(VALID_CONFIG)),
    deleted_length=st.integers(0, 8),
    insertion=st.binary(max_size=4) | values.map(str.encode),
)
def test_corrupted_file_is_loaded_or_rejected(load_config, offset, deleted_length, insertion):
    load_config(VALID_CONFIG[:offset] + insertion + VALID_CONFIG[offset + deleted_length :])


@pytest.mark.parametrize("name", Config.__struct_fields__)
def test_edge_case_top_level_value_is_loaded_or_rejected(load_config, name):
    for value in [*map(json.dumps, STRINGS), *LITERALS]:
        load_config(format_table({name: value}))


@pytest.mark.parametrize("name", ["token", "api_url", "webhook_url"])
def test_edge_case_credential_or_url_is_loaded_or_rejected(load_config, name):
    valid = {"type": '"telegram"', "token": '"1:a"', "api_url": '"http://127.0.0.1:1"', "webhook_secret": '"s"'}
    for value in STRINGS:
        load_config(b"[channels.tg]\n" + format_table(valid | {name: json.dumps(value)}))


@fuzz_settings(30)
@given(name=st.sampled_from(Config.__struct_fields__), value=values)
def test_random_top_level_value_is_loaded_or_rejected(load_config, name, value):
    load_config(format_table({name: value}))


@pytest.mark.parametrize("type_name", list_adapter_types())
@fuzz_settings(15)
@given(data=st.data())
def test_random_channel_value_is_loaded_or_rejected(load_config, type_name, data):
    adapter = load_adapter(type_name)
    parameters = [
        parameter
        for parameter in list(signature(adapter.__init__).parameters.values())[1:]
        if parameter.kind != parameter.VAR_KEYWORD
    ]
    valid_values = {
        parameter.name: '"http://127.0.0.1:1"' if "url" in parameter.name else '"1:a"' for parameter in parameters
    }
    required = {
        parameter.name: valid_values[parameter.name] for parameter in parameters if parameter.default is parameter.empty
    }
    names = st.sampled_from([*valid_values, "type"]) | st.sampled_from(
        [*adapter.extra_settings, *ChannelOptions.__struct_fields__]
    )
    overrides = data.draw(st.dictionaries(names, values, min_size=1, max_size=2))
    load_config(b"[channels.one]\n" + format_table({"type": f'"{type_name}"'} | required | overrides))
