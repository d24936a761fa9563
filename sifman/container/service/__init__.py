"""Named containers that keep running."""
