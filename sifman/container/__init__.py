"""Containers on this node: whether an image will run, starting it, querying its GPUs, and services."""
