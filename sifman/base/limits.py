"""Bounds on what a registry, an image or a file may ask of us. Each is well above any real one."""

TEXT_FILE_BYTES = 10_000_000
"""The largest size of a file that a user writes: settings, a recipe, an environment file."""

MANIFEST_BYTES = 5_000_000
CONFIG_BYTES = 8_000_000
REPLY_BYTES = 1 << 20
INDEX_DEPTH = 4
REDIRECTS = 10
TAG_PAGES = 1000
TAGS = 200_000
LAYERS = 1000
ENTRIES = 2_000_000
NAME_BYTES = 400_000_000
"""Of all paths and link targets together, which stay in memory."""
PATH_BYTES = 4095
PATH_DEPTH = 256
TAR_HEADER_BYTES = 1 << 20
UNPACKED_BYTES = 1 << 40
INFLATED_BYTES = 32_000_000_000
INFLATED_RATIO = 50
"""Layers may inflate to the bytes above, plus this many times their download."""
