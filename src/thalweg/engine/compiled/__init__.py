"""`Recipe(compile=True)`: the loss under `torch.compile`, and the step as a CUDA graph."""
