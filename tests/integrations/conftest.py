import os
from unittest import mock

import pytest

from tests.integrations import kit


@pytest.fixture(autouse=True)
def own_environment():
    """The frameworks keep settings in the environment and in singletons."""
    with mock.patch.dict(os.environ):
        yield
    kit.reset_accelerate()


@pytest.fixture(params=[kit.Lightning, kit.Transformers])
def trainer(request):
    return request.param()


@pytest.fixture(params=[kit.Lightning, kit.Transformers, kit.Accelerate])
def framework(request):
    return request.param()
