"""The two-class form of the loss."""
