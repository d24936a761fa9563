"""Bounds on what a registry, an image or a file may ask of sifman. Each is well above any real one."""

# What a user or an administrator writes.
TEXT_FILE_BYTES = 10_000_000
"""The size of any text file, such as a lock file or a site file."""
SHORT_FILE_BYTES = 1_000_000
"""The size of a kind of file that is a few pages long at most, such as a policy, a preset or a profile."""
COMMAND_BYTES = 100_000
"""The size of a command or an argument in a file. Linux starts no program with an argument over 131072 bytes."""
TOML_KEY_PARTS = 50
"""The parts of one dotted key. The parser's time and memory grow with the square of their number."""
YAML_ENTRIES = 200_000
"""The lines and commas of a YAML file together. They tell how long the parser takes, before it starts."""
INCLUDES = 200
"""How often a requirements file and those that it includes may include a file, all together."""
INSTRUCTIONS = 2000
"""The instructions of a Dockerfile. Each step keeps all variables, so memory grows with the square of their number."""

# What a registry sends.
MANIFEST_BYTES = 5_000_000
"""The size of a manifest or an index."""
CONFIG_BYTES = 8_000_000
"""The size of an image's configuration."""
REPLY_BYTES = 1 << 20
"""The size of a small reply, such as a token or an error."""
INDEX_DEPTH = 4
"""How deeply indexes may be nested."""
REDIRECTS = 10
"""The redirects of one request."""
TAG_PAGES = 1000
"""The pages of one list of tags."""
TAGS = 200_000
"""The tags of one repository."""

# What an image holds.
LAYERS = 1000
"""The layers of one image."""
ENTRIES = 2_000_000
"""The files, folders and links of one image."""
NAME_BYTES = 400_000_000
"""The length of all paths and link targets together, which stay in memory."""
PATH_BYTES = 4095
"""The length of one path."""
PATH_DEPTH = 256
"""The components of one path."""
TAR_HEADER_BYTES = 1 << 20
"""The size of the extended headers of one entry in a tar archive."""
UNPACKED_BYTES = 1 << 40
"""The size of an image's files once they are unpacked."""
INFLATED_BYTES = 32_000_000_000
"""What any image's layers may inflate to, however small their download is."""
INFLATED_RATIO = 50
"""Beyond INFLATED_BYTES, layers may inflate by this many times the size of their download."""
