"""A site's software tree: one file that describes a store and its modules, and making them match it."""
