"""`a5ctl validate`. `runner`, `reservation` and `gangs` talk to the cluster, and the other modules are pure."""
