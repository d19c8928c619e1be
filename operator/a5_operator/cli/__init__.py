"""a5ctl. Commands import what they need when they run, so that the light ones start fast."""
