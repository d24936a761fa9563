"""What a node has to offer a GPU image."""
