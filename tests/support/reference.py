"""HCCL's verdicts and the driver's topology files. Their licence keeps them out of this repository."""

import os
from pathlib import Path

import pytest

DIRECTORY = Path(os.environ.get("A5_REFERENCE_DATA") or Path(__file__).parents[3] / "shared")
CONFORMANCE = DIRECTORY / "conformance/ranktable"
TOPOLOGIES = DIRECTORY / "samples/hccl/topo"
TABLES = DIRECTORY / "samples/hccl/tables"

needed = pytest.mark.skipif(not TOPOLOGIES.is_dir(), reason="the reference data is absent; set A5_REFERENCE_DATA")
