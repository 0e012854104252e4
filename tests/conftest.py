"""Chooses where the kernels run, before anything imports Triton: on a GPU if there is one, else in the interpreter.

With CROSSENT_BACKEND=triton and no GPU, some other driver is expected to run the compiled kernels on CPU tensors.
"""

import os

import pytest
import torch

if not torch.cuda.is_available() and os.environ.get("CROSSENT_BACKEND") != "triton":
    os.environ["TRITON_INTERPRET"] = "1"
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
torch.set_num_threads(1 if "PYTEST_XDIST_WORKER" in os.environ else torch.get_num_threads())


def pytest_configure():
    """The interpreter patches the whole language anew for each call of a helper, which is most of its time."""
    if INTERPRETED:
        from triton.runtime import interpreter

        patched = set()

        def call(self, *arguments, **options):
            if self.fn.__module__.startswith("triton") and self.fn.__module__ not in patched:
                patched.add(self.fn.__module__)
                interpreter._patch_lang(self.fn)
            return self.rewrite()(*arguments, **options)

        interpreter.InterpretedFunction.__call__ = call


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
        return launch(kernel, *arguments, **options)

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
