"""References, settings and errors: what every other part builds on."""
