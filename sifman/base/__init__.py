"""The lowest layer, on which every other builds: references, OCI types, settings, errors, files and leases."""
