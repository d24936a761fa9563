"""The public functions. Each opens a session from the caller's environment, and hands the work to a lower layer.

`sifman/__init__.py` loads each module when one of its names is first used.
"""
