"""The files in which projects list their packages. `table.py` says which module reads and edits which."""
