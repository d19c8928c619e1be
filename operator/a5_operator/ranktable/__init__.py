"""HCCL rank tables: build, check, count links and pack. Pure."""
