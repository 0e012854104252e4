"""The output layer and the loss together, so that the logits can be made and used a piece at a time.

The logits are a matrix of tokens by classes. It is visited a rectangle, or *tile*, at a time. Forward reduces each
tile to a few statistics a token, which give the loss. Backward makes the tile's gradient, and multiplies it by the head
for the hidden states' gradient, and by the hidden states for the head's.

A step of `linear_cross_entropy` in bf16 on an H100 goes this way:

1. `entry.score_head` checks the arguments, and packs them into a `Call`.
2. `Operator.run`, in `core/operators.py`, sees that PyTorch is in eager mode, and asks `operator.py` here for a step.
   That has `planning.make_plan` make the `Plan`, once: which tokens count, the strategy, the route, and the tiles.
3. `Eager.forward`, also in `core/operators.py`, is the autograd function. It keeps the strategy, with its plan.
4. The strategy's `forward`, in `strategies/`, loops over chunks of tokens. For 8192 tokens the planner takes `Keep`.
5. The route's `statistics`, in `routes/`, gets a chunk's statistics from its hidden states and the head. It
   has the labels' logits made first, then the matmul, and then the matmul's partial sums merged.
6. `HeadKernels.matmul`, in `kernels/head/launch.py`, lays out the arguments of our matmul.
7. `launch` starts it.

Backward goes from `Eager.backward` to the same strategy's `backward`. For `Keep` that is the loop in
`strategies/tiled_backward.py`: it asks the route's `gradient` for each tile's, has `DenseBackward.multiply` in
`backward/` multiply it back, and rounds the sums with `strategies/gradients.py`.

Under `torch.compile`, steps 2 and 3 give way to the custom operators of `traced.py`, and the rest is the same.

Each question has one place, where each answer also says what it costs in bytes and seconds:

| Question                                          | Place         | Answers today                             |
|---------------------------------------------------|---------------|-------------------------------------------|
| What passes from forward to backward?             | `strategies/` | Every logit, the gradients, or neither    |
| How are a tile's logits made?                     | `routes/`     | By our matmul, or by PyTorch's            |
| How does a slice of the head become an operand?   | `operands.py` | As it is stored, or cast                  |
| How is a tile's gradient multiplied back?         | `backward/`   | Exactly, in fp8, or on a sample           |

`planner.py` adds up those costs for a `Problem`, which describes a call without its tensors, and chooses.
`cards.py` gives it the card's rates and default limits, and `agreement.py` makes the ranks of a split head plan alike.
`head.py` says what tensors a head has, and checks them.
"""
