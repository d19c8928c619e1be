"""The variables that torchrun reads in place of its flags."""

ADDRESS = "PET_MASTER_ADDR"
PORT = "PET_MASTER_PORT"
PROCESSES = "PET_NPROC_PER_NODE"
NODES = "PET_NNODES"
NODE_RANK = "PET_NODE_RANK"
