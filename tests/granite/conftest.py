import pytest

from tests.support.requirements import why_missing


@pytest.fixture(scope="session", autouse=True)
def downloaded():
    from tests.granite.test_granite import GRANITE

    if error := why_missing(GRANITE):
        pytest.skip(str(error))
