"""MindCluster's AscendJob: what it means, the objects that it stands for, and what to do next. No I/O."""
