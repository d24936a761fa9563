"""Services: containers that keep running under a name. `services` starts, lists and stops them."""
