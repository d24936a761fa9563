"""What is on shared storage: images, names and use markers. No network."""
