"""Trackers: mirrors of the run directory, each updated by a process that follows its files.

That process starts in `sender`. Nothing that it imports may import torch.
"""
