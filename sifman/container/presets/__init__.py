"""Presets: files that give containers a site's MPI, its network and whatever else they need of the node."""
