"""The command line: parse, call one function, print. Nothing else prints or exits."""

import gc

# Loading modules and listing layers make many objects and no garbage, so frequent collections only cost time.
gc.set_threshold(100_000)
