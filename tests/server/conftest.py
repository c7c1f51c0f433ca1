import pytest
from servers import serving


@pytest.fixture(scope="session")
def server(smol):
    """Serves the default model."""
    with serving(smol) as clients:
        yield clients
