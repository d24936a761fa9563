"""The command line: parse, call one function, print. Nothing else prints, exits or changes the process."""

import gc

# Loading modules and listing a million files make many objects and no cycles, so collections only cost time.
gc.set_threshold(100_000, 100, 100)
