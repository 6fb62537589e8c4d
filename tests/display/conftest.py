import pytest

from tests.display.support import folding, plain


@pytest.fixture(params=[folding, plain])
def render(request):
    return request.param
