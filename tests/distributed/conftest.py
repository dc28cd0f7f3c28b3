"""The hosts that jobs may span."""

import pytest
from launching import two_hosts


@pytest.fixture(scope="session")
def hosts(tmp_path_factory):
    with two_hosts(tmp_path_factory.mktemp("hosts")) as made:
        yield made
