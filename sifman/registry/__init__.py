"""References to bytes: the registry client, its tokens and the catalogue."""
