"""What a node is wired to: products, EIDs, levels, topology files and reach. Pure."""
