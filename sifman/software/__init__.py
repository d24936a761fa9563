"""The packages in an image, read from the records of its package managers. Nothing here mounts or starts it."""
