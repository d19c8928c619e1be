"""Who probes whom, and what lost or slow probes point to. Pure."""
