"""Chooses where the kernels run, before anything imports Triton: on a GPU if there is one, else in the interpreter.

With CROSSENT_BACKEND=triton and no GPU, which is `make emulate`, they are compiled and run under tests/ptxrun.
"""

import dataclasses
import os
import sys

import pytest
import torch

EMULATED = not torch.cuda.is_available() and os.environ.get("CROSSENT_BACKEND") == "triton"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "0" if EMULATED else "1"
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
torch.set_num_threads(1 if "PYTEST_XDIST_WORKER" in os.environ else torch.get_num_threads())


def pytest_configure():
    if EMULATED:
        from . import ptxrun

        ptxrun.install()
    if INTERPRETED:
        from triton.runtime import interpreter

        # The interpreter works out whether each integer sum overflows, and then drops the answer.
        builder, patched = interpreter.interpreter_builder, set()
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

        # And it patches the whole language anew for each call of a helper, which is most of its time.
        def call(self, *arguments, **options):
            if self.fn.__module__.startswith("triton") and self.fn.__module__ not in patched:
                patched.add(self.fn.__module__)
                interpreter._patch_lang(self.fn)
            return self.rewrite()(*arguments, **options)

        interpreter.InterpretedFunction.__call__ = call


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("compiled") and INTERPRETED:
        pytest.skip("needs compiled kernels: a GPU, or `make emulate`")
    if item.get_closest_marker("emulated") and not EMULATED:
        pytest.skip("needs the emulator: `make emulate`")


@pytest.fixture(autouse=True)
def fresh_state():
    from crossent_triton.logits.speculative import latest_upstream

    torch.manual_seed(0)
    latest_upstream.clear()
    yield
    if internals := sys.modules.get("crossent_triton.kernels.triton_internals"):
        internals.launchers.clear()  # they may have been planned with patched constants


def record_launches(monkeypatch):
    """Also checks that no launcher keeps to machine code that Triton would not have chosen."""
    from crossent_triton.kernels.triton_internals import Launcher

    names, launch = [], Launcher.__call__

    def recording(self, programs, *arguments):
        names.append(self.kernel.__name__)
        if self.compiled is not None:
            assert self.kernel.warmup(*arguments, grid=(1,), **self.options) is self.compiled, names[-1]
        return launch(self, programs, *arguments)

    monkeypatch.setattr(Launcher, "__call__", recording)
    return names


@pytest.fixture
def launches(monkeypatch):
    """The names of the kernels launched. A test that takes this fails unless one was."""
    yield (names := record_launches(monkeypatch))
    assert names, "no kernel ran"


@pytest.fixture
def gpu_tilings(monkeypatch):
    """For a test about how work is cut up: the interpreter would otherwise take a few large blocks of its own."""
    if INTERPRETED:
        from triton.language import constexpr

        from crossent_triton.kernels import tiling

        def matmul(hidden, classes):  # the interpreter has no persistent programs
            return tiling.Matmul(**{**vars(tiling.matmul_tiling(90, hidden)), "resident": 0})

        monkeypatch.setattr("crossent_triton.kernels.row.plan.INTERPRETED", constexpr(False))
        monkeypatch.setattr(tiling, "interpreter_matmul", matmul)


@pytest.fixture(params=["kernels"] if EMULATED else ["kernels", "plain"])
def backend(request, monkeypatch):
    """Runs a test on the kernels, proving that they ran, and again in plain PyTorch, which needs no emulator."""
    if request.param == "plain":
        monkeypatch.setenv("CROSSENT_BACKEND", "torch")
    else:
        request.getfixturevalue("launches")
    return request.param
