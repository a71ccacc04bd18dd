"""Runs one model on the ranks of a torch.distributed group, each with a share of its weights."""
