"""Finding the container runtime, and planning how it starts a container: its flags, binds and variables."""
