import pytest

from tests.support.server import Server


@pytest.fixture(scope="session")
def server(moe):
    with Server(moe, "--max-requests", 8, key="secret") as server:
        yield server.ready()
