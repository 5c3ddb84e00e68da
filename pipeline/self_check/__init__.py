"""The fast path proves itself on the user's GPU, against plain PyTorch, before it does any work."""
