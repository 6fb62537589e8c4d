import pytest

from tests.distributed.world import World


@pytest.fixture(scope="session", params=[2, 3], ids="{}_ranks".format)
def world(request):
    world = World(request.param)
    yield world
    world.stop()
