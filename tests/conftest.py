"""Chooses where the kernels run, before anything imports Triton: on a GPU if there is one, else in the interpreter.

With CROSSENT_BACKEND=triton and no GPU, some other driver is expected to run the compiled kernels on CPU tensors.
"""

import os

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available() and os.environ.get("CROSSENT_BACKEND") != "triton":
    os.environ["TRITON_INTERPRET"] = "1"
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
torch.set_num_threads(1 if "PYTEST_XDIST_WORKER" in os.environ else torch.get_num_threads())

# Compiled, nearly every example is a new kernel.
examples = int(os.environ.get("CROSSENT_EXAMPLES", 60 if INTERPRETED else 8))
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=examples, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def fresh_state():
    from crossent_triton.guessing import latest_guesses

    torch.manual_seed(0)
    latest_guesses.clear()


@pytest.fixture
def launches(monkeypatch):
    """The names of the kernels launched. A test that takes this fails unless one was."""
    from crossent_triton.kernels import launch as module

    names, launch = [], module.launch

    def recording(kernel, *arguments, **options):
        names.append(kernel.__name__)
        launch(kernel, *arguments, **options)

    monkeypatch.setattr(module, "launch", recording)
    yield names
    assert names, "no kernel ran"


@pytest.fixture(params=["kernels", "plain"])
def backend(request, monkeypatch):
    """Runs a test on the kernels, proving that they ran, and again in plain PyTorch."""
    if request.param == "plain":
        monkeypatch.setenv("CROSSENT_BACKEND", "torch")
    else:
        request.getfixturevalue("launches")
    return request.param
