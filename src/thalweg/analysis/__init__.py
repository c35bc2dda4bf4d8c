"""What needs both the trainer and the diagnostics."""
