from tests.inference.conftest import double_precision  # noqa: F401
