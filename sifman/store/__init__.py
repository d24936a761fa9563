"""What lies on shared storage: images, names, holds and leases. Nothing here uses the network."""
