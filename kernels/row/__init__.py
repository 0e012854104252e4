"""The kernels that read logits from memory."""
