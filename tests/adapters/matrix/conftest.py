import pytest

from tests.support.synapse import User, run_synapse


@pytest.fixture(scope="session")
def synapse(tmp_path_factory):
    with run_synapse(tmp_path_factory.mktemp("synapse")) as url:
        yield url


@pytest.fixture
async def bot(synapse):
    return await User.register(synapse, "bot")


@pytest.fixture
async def ada(synapse):
    return await User.register(synapse, "ada")


@pytest.fixture
async def room(ada, bot):
    return await ada.open_room(bot)
