"""Bounds on what a registry or an image may ask of us. Each is well above any real image."""

MANIFEST_BYTES = 8 << 20
CONFIG_BYTES = 16 << 20
REPLY_BYTES = 1 << 20
INDEX_DEPTH = 4
REDIRECTS = 10
LAYERS = 1000
ENTRIES = 5_000_000
PATH_BYTES = 4095
PATH_DEPTH = 256
TAR_HEADER_BYTES = 1 << 20
UNPACKED_BYTES = 1 << 40
