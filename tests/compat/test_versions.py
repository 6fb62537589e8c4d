import pytest

from treetensor._compat.dynamo.compiler import release_of


@pytest.mark.parametrize(
    "version", ["2.12.0", "2.12.0a0+git", "2.12.0.dev20260101+cu130", "2.12.1"]
)
def test_a_build_counts_as_its_release(version):
    assert (2, 11) < release_of(version) == (2, 12) > release_of("2.9.1")
