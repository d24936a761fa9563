"""What is on shared storage: images, names, holds and claims. No network."""
