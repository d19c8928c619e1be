"""Which NPUs are in service: fault levels, quarantine and resets. Pure."""
