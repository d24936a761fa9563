"""NVIDIA: its driver on this node, the CUDA code in libraries, and the rules for what runs where."""
