"""Computing a loss from a trace of its torch calls. `traced_loss` is the entry point."""
