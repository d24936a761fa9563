"""The tools that resolve and install Python packages inside a base: uv where it runs, and else pip."""
