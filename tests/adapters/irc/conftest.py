import pytest

from tests.support.ngircd import run_ngircd


@pytest.fixture(scope="session")
def ngircd(tmp_path_factory):
    with run_ngircd(tmp_path_factory.mktemp("ngircd")) as port:
        yield port
