"""What runs kernels: a GPU, or Triton's interpreter. `choice.py` decides which."""
