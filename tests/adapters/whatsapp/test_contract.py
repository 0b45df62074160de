"""The contract tests against the fake Cloud API."""

from sendledger.testkit.contract import AdapterContract
from tests.adapters.whatsapp.fake_server import WhatsAppHarness


class TestContract(WhatsAppHarness, AdapterContract):
    pass
