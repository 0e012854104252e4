"""verl's own call of its fused head, with ours in its place. verl's kernel needs a GPU, so its PyTorch form judges."""

import torch
import torch.distributed as dist
from ranks import on_two_ranks
from verl.models.transformers.fused_lm_head import fused_lm_head_forward
from verl.utils.import_utils import import_external_libs

import crossent_triton as ct


def main():
    head, hidden = torch.nn.Linear(16, 100, bias=False), torch.randn(3, 7, 16, requires_grad=True)
    labels, upstream = torch.randint(100, (3, 7)), torch.randn(2, 3, 7)

    def with_gradients(results):
        return *results, *torch.autograd.grad(results, (hidden, head.weight), tuple(upstream))

    expected = with_gradients(fused_lm_head_forward(head, hidden, labels, 0.7, "torch"))
    import_external_libs("crossent_triton.integrations.verl")
    with ct.watch() as seen:
        torch.testing.assert_close(with_gradients(fused_lm_head_forward(head, hidden, labels, 0.7, "triton")), expected)
    assert seen.fused == 1

    # As its Megatron engine calls it, which then sums the ranks' gradients of the hidden states.
    from verl.utils.kernel.linear_cross_entropy import linear_cross_entropy

    shard = head.weight.chunk(2)[dist.get_rank()]
    found = with_gradients(linear_cross_entropy(hidden, shard, labels, 0.7, "none", dist.group.WORLD))
    for share in found[2:]:
        dist.all_reduce(share)
    torch.testing.assert_close(found, expected)

    # With `use_liger`, it expects them to have been summed.
    found = linear_cross_entropy(hidden, shard, labels, 0.7, "none", dist.group.WORLD, impl_backend="liger")
    torch.testing.assert_close(with_gradients(found)[2], expected[2])

    several = torch.stack([labels, labels.roll(1)], -1)
    log_probs, _ = linear_cross_entropy(hidden, head.weight, several)
    torch.testing.assert_close(log_probs, head(hidden).log_softmax(-1).gather(-1, several))
    mean, entropy = linear_cross_entropy(hidden, head.weight, labels.flatten(), 0.7, "mean")
    torch.testing.assert_close((mean, entropy), (expected[0].mean(), expected[1]))


on_two_ranks(main)
