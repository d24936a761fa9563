"""Scripts that run under a base image's own Python, which is 3.8 or later. They import nothing of sifman."""
