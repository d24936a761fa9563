"""What a node has, what an image requires, and the pure function that compares the two."""
