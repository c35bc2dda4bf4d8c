"""Computing a loss from a recording of it. `traced` puts the other modules together."""
