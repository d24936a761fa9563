"""Bytes to a SIF: layers, the merged tree, squashfs and the SIF container. No network, no store."""
