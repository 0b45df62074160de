from base64 import urlsafe_b64decode, urlsafe_b64encode

import pytest

from sendledger.adapters.support.credentials import CredentialCipher

CREDENTIAL = "https://hooks.example/commands/é/secret"
CIPHER = CredentialCipher("bot token")
ENCRYPTED = CIPHER.encrypt(CREDENTIAL)


def test_only_the_same_bot_token_decrypts():
    assert b"secret" not in urlsafe_b64decode(ENCRYPTED)
    assert CredentialCipher("bot token").decrypt(ENCRYPTED) == CREDENTIAL
    assert CredentialCipher("new bot token").decrypt(ENCRYPTED) is None


def test_redelivered_credential_has_the_same_ciphertext():
    assert CIPHER.encrypt(CREDENTIAL) == ENCRYPTED


def test_change_of_any_byte_is_detected():
    data = urlsafe_b64decode(ENCRYPTED)
    for index, byte in enumerate(data):
        altered = data[:index] + bytes([byte ^ 1]) + data[index + 1 :]
        assert CIPHER.decrypt(urlsafe_b64encode(altered).decode()) is None


@pytest.mark.parametrize("encrypted", ["", "a", "é", ENCRYPTED[:-4]])
def test_malformed_input_is_rejected(encrypted):
    assert CIPHER.decrypt(encrypted) is None
