"""What a node has, what an image needs, and a pure function between the two."""
