"""Which NPUs a request gets. Pure."""
