import importlib.util
import warnings

import pytest

from ..conftest import EMULATED

collect_ignore_glob = [] if importlib.util.find_spec("transformers") else ["*.py"]


@pytest.fixture(autouse=True)
def strict_and_quick(request, monkeypatch):
    """A call that is not fused fails the test. Only the tests that ask for `launches` wait for the interpreter."""
    from crossent_triton import hf

    if "launches" not in request.fixturenames:
        if EMULATED:
            pytest.skip("runs no kernel")
        monkeypatch.setenv("CROSSENT_BACKEND", "torch")
    with warnings.catch_warnings():
        warnings.simplefilter("error", hf.NotFusedWarning)
        yield


@pytest.fixture
def heads(monkeypatch):
    """The `Head` of each call of our linear function. A test that takes this fails unless there was one."""
    from .tiny_models import watch_heads

    seen = watch_heads(monkeypatch)
    yield seen
    assert seen, "our linear function did not run"
