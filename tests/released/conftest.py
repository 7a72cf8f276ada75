import pytest

from tests.released.surface import User


@pytest.fixture
def user(tmp_path):
    return User(tmp_path)
