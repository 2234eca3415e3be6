import os
from unittest import mock

import pytest


@pytest.fixture(autouse=True)
def offline():
    """This also undoes what the frameworks put into the environment of the tests that follow."""
    with mock.patch.dict(os.environ, HF_HUB_OFFLINE="1"):
        yield
