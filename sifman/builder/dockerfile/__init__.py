"""Dockerfiles. `parse` splits the text, `evaluate` works out its steps, and `execute` runs or finds each."""
