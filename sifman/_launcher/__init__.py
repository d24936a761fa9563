"""The launcher: it repeats a recent start without loading the rest of sifman.

Loading the program takes longer than starting a container. So after an ordinary start, `container/recorder.py` writes
a record of the plan, and the entry points try `replay` first. The launcher never plans, and any doubt is a miss.

These modules import nothing else of sifman, and only those parts of the standard library that load quickly. That rules
out `typing`, `dataclasses` and `pathlib`. The planner uses `paths`, `files`, `attach` and `usage` too, so that each
rule is written once.
"""
