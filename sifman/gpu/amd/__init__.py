"""AMD: its GPUs on this node, the HIP code in libraries, and the rules for what runs where."""
