"""A project's environments: reading what they ask for, locking it, and building it as a thin layer over a base.

`sync.py` has the steps from top to bottom. Starting an environment needs nothing from this package.
"""
