"""The seam to the hardware: one Protocol and three implementations."""
