import gc

import pytest


@pytest.fixture(autouse=True)
def quick_collections():
    """Each retry after running out of memory collects garbage, which would walk all of torch."""
    gc.freeze()
    yield
    gc.unfreeze()
