"""What every function shares: options, checks, custom operators and the plain PyTorch back end."""
