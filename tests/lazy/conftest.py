import warnings

import pytest

import crossent_triton as ct

from ..conftest import EMULATED


@pytest.fixture(autouse=True)
def strict_and_quick(request, monkeypatch):
    """A call that is not fused fails the test. Only the tests that ask for `launches` wait for the interpreter."""
    if "launches" not in request.fixturenames:
        if EMULATED:
            pytest.skip("runs no kernel")
        monkeypatch.setenv("CROSSENT_BACKEND", "torch")
    with warnings.catch_warnings():
        warnings.simplefilter("error", ct.NotFusedWarning)
        yield
