"""What a workload asks for: its size, its pods' ranks and their environment. Pure."""
