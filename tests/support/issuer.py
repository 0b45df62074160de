"""Helpers for fake servers: a signing key for webhook JWTs, and the visible text of Markdown."""

import time
from datetime import UTC, datetime
from functools import cache
from html.parser import HTMLParser

import jwt
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from markdown_it import MarkdownIt

_MARKDOWN = MarkdownIt("commonmark").enable("strikethrough")


@cache
class Issuer:
    """An RSA key, generated once for each `name`."""

    def __init__(self, name):
        self.name, self.key = name, rsa.generate_private_key(65537, 2048)
        self.jwk = jwt.get_algorithm_by_name("RS256").to_jwk(self.key.public_key(), as_dict=True) | {"kid": name}
        key_format = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        self.private_pem = self.key.private_bytes(*key_format).decode()

    def certificate(self):
        subject, now = x509.Name.from_rfc4514_string(f"CN={self.name}"), datetime.now(UTC)
        builder = x509.CertificateBuilder(subject, subject, self.key.public_key(), 1, now, now)
        return builder.sign(self.key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM).decode()

    def headers(self, kid=None, **claims):
        """Return request headers with a signed token. A claim whose value is None is omitted."""
        claims = {name: value for name, value in ({"exp": time.time() + 600} | claims).items() if value is not None}
        token = jwt.encode(claims, jwt.Key.load(self.key, "RS256"), headers={"kid": kid or self.name})
        return {"content-type": "application/json", "authorization": f"Bearer {token}"}


def read_markdown(markup):
    """Return the visible text of CommonMark with HTML. Unescaped tags are dropped, as a client drops them."""
    parser, pieces = HTMLParser(), []
    parser.handle_data = pieces.append
    parser.feed(_MARKDOWN.render(markup))
    parser.close()
    return "".join(pieces).strip()
