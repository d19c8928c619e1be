"""The process on each node: device plugin, inventory and table delivery."""
