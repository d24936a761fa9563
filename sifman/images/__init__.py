"""Images by name: resolving, pulling, updating, holding, removing and verifying them."""
