"""Shared libraries of the node in a container: which ones must come along, and whether the image can load them.

`swap` decides this for a preset's libraries, and `driver` for those that `--nv` brings.
"""
