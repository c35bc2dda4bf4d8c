"""How batches become a gradient: on one device, per example, under DDP or under FSDP2."""
