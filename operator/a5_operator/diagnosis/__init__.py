"""From CANN's codes and a job's logs to one verdict.

`scan` and all that it imports are shipped into job containers: standard library only, and Python 3.8.
"""
