"""Writes the pickles that `tests/test_stored.py` opens, under the version of the release that is imported.

To add those of a release, export its tree and put that first on the path:

    PYTHONPATH=/tmp/release python tests/data/make.py
"""

import sys
from pathlib import Path

import torch

import crossent_triton as ct
from crossent_triton import hf

FOLDER = Path(__file__).resolve().parent


def modules():
    """Each module with options that are not its defaults, and what it gives on some inputs."""
    weight, target = torch.rand(7) + 0.5, torch.tensor([[0, 6, 3, 2], [5, 3, 1, 4]])
    options = {"weight": weight, "ignore_index": 3, "label_smoothing": 0.1, "logit_scale": 0.5, "softcap": 2.0}
    loss = ct.CrossEntropyLoss(**options, z_loss=0.01, normalizer=torch.tensor(5.0), return_stats=True)
    head = ct.LinearCrossEntropyLoss(
        16, 9, **options, bias=True, reduction="sum", z_loss=0.01, shift=1, vocab_size=7, logits_dtype=torch.float32,
        max_workspace_bytes=2**20, return_stats=True,
    )  # fmt: skip
    saved = {}
    for name, module, shape in (("loss", loss, (2, 7, 4)), ("head", head, (2, 4, 16))):
        input = torch.randn(shape, requires_grad=True)
        result = module(input, target)
        gradients = torch.autograd.grad(result[0], [input, *module.parameters()])
        saved[name] = {"module": module, "inputs": (input, target), "result": result, "gradients": gradients}
    return saved


def fused():
    """A fused layer, a model that is patched for lazy logits, and some top classes."""
    from tests.data.stored_llama import StoredLlama

    layer, hidden = ct.fuse(torch.nn.Linear(16, 9), max_workspace_bytes=2**20), torch.randn(4, 16)
    model = hf.patch(StoredLlama(), lazy=True, gradient_tolerance=0.02)
    return {"layer": layer, "model": model, "hidden": hidden, "top": ct.linear_topk(hidden, layer.weight.detach(), 3)}


def patched():
    """A patched model, and the outputs of one fused call."""
    from tests.data.stored_llama import StoredLlama

    model = hf.patch(
        StoredLlama(), loss_only_eval=True, label_smoothing=0.2, z_loss=0.01, return_stats=True,
        logits_dtype=torch.float32, max_workspace_bytes=2**20,
    )  # fmt: skip
    ids = torch.randint(101, (2, 5))
    with torch.no_grad():
        return {"model": model, "outputs": model(input_ids=ids, labels=ids)}


if __name__ == "__main__":
    sys.path.insert(0, str(FOLDER.parents[1]))  # for this tree's `tests`, now that the release has been imported
    torch.manual_seed(0)
    for make in (modules, patched, fused):
        torch.save(make(), FOLDER / f"{make.__name__}-{ct.__version__}.pt")
    print(f"written by {ct.__file__}")
