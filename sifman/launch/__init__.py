"""Finding the container runtime, planning a launch and starting it."""
