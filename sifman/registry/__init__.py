"""Where images come from: the registry client with its logins and mirrors, image archives, and the catalogue."""
