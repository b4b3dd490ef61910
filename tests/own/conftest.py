import pytest

from tests.own import methods


@pytest.fixture(scope="package", autouse=True)
def defined():
    methods.define()
