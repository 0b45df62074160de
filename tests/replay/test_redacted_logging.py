from sendledger.adapters.support.redaction import Secrets
from sendledger.replay.redacted_logging import redact, register_secrets


def test_channels_with_equal_credentials_redact_their_own_access_tokens():
    first, second = Secrets(["shared-Kq7vX2pL"]), Secrets(["shared-Kq7vX2pL"])
    register_secrets(first)
    register_secrets(second)
    assert redact("key shared-Kq7vX2pL") == "key [redacted]"

    first.add("Zt4mW9bN3cRy")
    second.add("Hd8sJ5fG1uEo")
    assert redact("Zt4mW9bN3cRy, Hd8sJ5fG1uEo") == "[redacted], [redacted]"
