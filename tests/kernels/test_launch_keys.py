"""A launcher that has bound to machine code is never given arguments for which Triton would choose other code.

Nothing is compiled or run, and the tensors have no memory, so any machine can check both vendors at any size.
"""

import itertools
import string
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import make_backend  # noqa: E402
from triton.runtime.jit import create_function_from_signature  # noqa: E402

from crossent_triton.core.backend import kernels  # noqa: E402
from crossent_triton.kernels import triton_internals as internals  # noqa: E402
from crossent_triton.kernels.arguments import (  # noqa: E402
    Batch,
    Broadcast,
    Gradients,
    Objective,
    PerToken,
    Total,
    Upstream,
)
from crossent_triton.kernels.features import features_of  # noqa: E402

pytestmark = pytest.mark.compiled
TARGETS = {"nvidia": GPUTarget("cuda", 90, 32), "amd": GPUTarget("hip", "gfx942", 64)}
# Counts that Triton treats apart, then enough to take the logits, each scratch buffer and each count past 2**31.
TOKENS = [1, 16, 17, *(2**power + more for power in range(10, 33) for more in (0, 1))]


@pytest.fixture(params=TARGETS)
def vendor(request):
    return make_backend(TARGETS[request.param])


@pytest.fixture
def reused(vendor, monkeypatch):
    """Holds each bound launch against Triton's own choice, and counts those of each kernel."""
    counts = Counter()

    def unbound(launcher, programs, *first):
        kernel = launcher.kernel
        binder = create_function_from_signature(kernel.signature, kernel.params, vendor)
        bound = dict(zip(kernel.arg_names, binder(*first)[1], strict=True))

        def run(*launch):
            chosen = dict(zip(kernel.arg_names, binder(*launch[-len(first) :])[1], strict=True))
            assert chosen == bound, kernel.__name__
            counts[kernel.__name__] += 1

        metadata = SimpleNamespace(num_warps=4, shared=0)
        return SimpleNamespace(run=run, function=None, packed_metadata=None, metadata=metadata, n_regs=40)

    monkeypatch.setattr(internals.Launcher, "unbound", unbound)
    return counts


class Memory:
    """Makes a call's tensors. The one numbered `odd` lies `offset` elements into a storage with room to `spare`."""

    def __init__(self, odd=None, offset=0, spare=0):
        self.odd, self.offset, self.spare, self.made = odd, offset, spare, 0

    def __call__(self, *shape, dtype=torch.float32):
        offset, spare = (self.offset, self.spare) if self.made == self.odd else (0, 0)
        size, self.made = torch.Size(shape).numel(), self.made + 1
        return torch.empty(offset + size + spare, dtype=dtype, device="meta")[offset : offset + size].view(shape)


def rows_of(new, tokens, classes):
    logits, labels = new(tokens, classes, dtype=torch.bfloat16), new(tokens, dtype=torch.int64)
    batch = Batch(logits, labels, class_weights=new(classes), token_weights=new(tokens), temperatures=new(tokens))
    return batch, Objective(softmax_scale=new()), features_of(labels=True, weighted=True, entropy=True, argmax=True)


def statistics(new, tokens, classes):
    results, total = PerToken(new(tokens), new(tokens), entropy=new(tokens)), Total(new(), new(), new())
    kernels().row_pass(*rows_of(new, tokens, classes), records=new(tokens, 8), results=results, total=total)


def gradient(new, tokens, classes):
    upstream, gradients = Upstream(new(), new(), dlse=new(tokens)), Gradients(new(tokens, classes))
    kernels().row_pass(*rows_of(new, tokens, classes), known=new(tokens, 8), upstream=upstream, gradients=gradients)


def speculative(new, tokens, classes, results=None):
    rows = rows_of(new, tokens, classes)
    _, verify = kernels().speculate(*rows, new(2), new(), new(tokens, classes), None, None, results or PerToken())
    verify(new())


def speculative_with_losses(new, tokens, classes):
    speculative(new, tokens, classes, PerToken(new(tokens)))


def binary(new, tokens, classes):
    operands = new(tokens, classes), new(tokens, classes), Broadcast(new(tokens, classes)), Broadcast(new(7), 7)
    outputs = {"total": Total(new(), None, new()), "gradients": Gradients(new(tokens, classes))}
    kernels("binary").element_pass(*operands, **outputs, latest=new(2))(new())


CALLS = {
    (statistics, 3): {"narrow_kernel", "reduce_kernel"},
    (statistics, 128256): {"row_kernel", "reduce_kernel"},
    (gradient, 3): {"narrow_kernel"},
    (gradient, 128256): {"row_kernel"},
    (speculative, 1000): {"prepare_kernel", "narrow_kernel", "reduce_kernel"},
    (speculative_with_losses, 1000): {"prepare_kernel", "narrow_kernel", "reduce_kernel"},
    (speculative, 1025): {"prepare_kernel", "row_kernel", "board_kernel", "verify_kernel"},
    (speculative_with_losses, 128256): {"prepare_kernel", "row_kernel", "board_kernel", "verify_kernel"},
    (binary, 3): {"prepare_kernel", "binary_kernel", "reduce_kernel"},
}
every_call = pytest.mark.parametrize(("call", "classes"), CALLS)


@every_call
@pytest.mark.parametrize("order", [list, reversed])
def test_any_count_of_tokens(reused, call, classes, order):
    for tokens in order(TOKENS):
        call(Memory(), tokens, classes)
    assert set(reused) == CALLS[call, classes]


@every_call
def test_each_tensor_at_any_place_in_a_storage_of_any_size(reused, call, classes):
    call(ordinary := Memory(), 32, classes)
    for odd, (offset, spare) in itertools.product(range(ordinary.made), [(1, 0), (16, 0), (0, 2**31)]):
        for tokens in (2**18, 32):  # the first are too many for one program to sum
            call(Memory(odd, offset, spare), tokens, classes)
    assert set(reused) == CALLS[call, classes]


def test_a_signature_parts_storages_where_triton_does(vendor):
    choices = {}
    for size in range(2**31 - 2, 2**31 + 2):
        view = torch.empty(size, dtype=torch.uint8, device="meta")[:16]
        chosen = vendor.get_tensor_specialization(view, align=True)
        assert choices.setdefault(internals.signature(view), chosen) == chosen
    assert len(choices) == 2


def test_triton_has_no_specialisation_that_is_new_to_us(vendor):
    """Each is a letter: D for a multiple of 16, and S for a small storage. `signature` must cover any other."""
    letters = {letter for letter in string.ascii_letters + string.digits if vendor.parse_attr(letter)}
    assert letters == ({"D", "S"} if vendor.target.backend == "hip" else {"D"})
