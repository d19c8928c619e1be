import os

import hypothesis

os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
hypothesis.settings.load_profile("seeded")
