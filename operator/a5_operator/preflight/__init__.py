"""Proves a job's fabric with a real collective. It runs in the job's image: Python 3.8, standard library alone."""
