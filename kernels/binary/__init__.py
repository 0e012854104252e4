"""Binary cross-entropy with logits, in which each element is a loss of its own."""
