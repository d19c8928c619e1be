"""`a5ctl doctor`: `gather` reads the cluster once, `checks` judges what was read, and `bundle` saves it."""
