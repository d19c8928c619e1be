"""The picture of a cluster that `a5ctl topology` draws."""
