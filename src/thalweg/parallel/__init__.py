"""Where the work runs: devices, and the processes that share them."""

from thalweg.parallel.visible_devices import map_device

__all__ = ["map_device"]
