import pytest

from sendledger.adapters import Adapter, Capabilities
from sendledger.adapters.feishu import Feishu
from sendledger.adapters.irc import IRC
from sendledger.adapters.telegram import Telegram

TOKEN, URL = "1:first", "https://api.telegram.org"


class AdapterWithoutConnection(Adapter):
    capabilities = Capabilities(text_limit=10)

    def __init__(self, token, api_url, **options):
        super().__init__(secrets=[token], **options)

    async def send(self, call):
        raise NotImplementedError


@pytest.mark.parametrize("adapter_class", [Telegram, AdapterWithoutConnection])
def test_only_credentials_and_endpoints_change_the_fingerprint(adapter_class):
    expected = adapter_class(TOKEN, URL).compute_fingerprint()
    assert adapter_class(api_url=URL, token=TOKEN).compute_fingerprint() == expected
    assert adapter_class(TOKEN, URL, failure_notice="Sorry").compute_fingerprint() == expected
    assert adapter_class("1:second", URL).compute_fingerprint() != expected
    assert adapter_class(TOKEN, "https://example.org").compute_fingerprint() != expected


def test_defaults_and_unrelated_settings_do_not_change_the_fingerprint():
    assert Telegram(TOKEN, webhook_secret="other").compute_fingerprint() == Telegram(TOKEN, URL).compute_fingerprint()
    assert (
        Feishu("cli_a", "key", render_as="text").compute_fingerprint() == Feishu("cli_a", "key").compute_fingerprint()
    )


def test_a_port_changes_the_fingerprint():
    assert (
        IRC("example.org", "bot", port=1).compute_fingerprint()
        != IRC("example.org", "bot", port=2).compute_fingerprint()
    )


def test_fingerprint_has_16_bits():
    assert len(bytes.fromhex(Telegram(TOKEN).compute_fingerprint())) == 2
