"""From CANN's codes and a job's logs to one verdict.

This file, `codes` and `scan` are shipped into job containers: standard library only, and Python 3.8.
"""
