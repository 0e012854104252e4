import importlib.util

import pytest

from ..lazy.conftest import strict_and_quick  # noqa: F401

collect_ignore_glob = [] if importlib.util.find_spec("transformers") else ["*.py"]


@pytest.fixture
def heads(monkeypatch):
    """The `Head` of each call of our linear function. A test that takes this fails unless there was one."""
    from .tiny_models import watch_heads

    seen = watch_heads(monkeypatch)
    yield seen
    assert seen, "our linear function did not run"
