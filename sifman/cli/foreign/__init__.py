"""Command lines of Apptainer and Docker in which only the first word has been replaced with `sifman`.

`table` declares each foreign flag with its meaning, and `lines` turns a whole line into sifman's own words before click
parses it. docs/coming-from.md describes the result.
"""

FOREIGN_VERBS = {
    **dict.fromkeys(["images", "image", "list"], "ls"),
    **dict.fromkeys(["cache", "prune", "system"], "gc"),
    **dict.fromkeys(["remote", "registry"], "login"),
    "inspect": "info",
    "instance": "service",
    "ps": "service ls",
    "logs": "service logs",
    "stop": "service stop",
    "rmi": "rm",
    "tag": "alias set",
    "buildx": "build",
    "save": "pull -o FILE",
    "load": "pull docker-archive:FILE",
    **dict.fromkeys(["install", "pip", "conda"], "add"),
    "uninstall": "remove",
    "sbatch": "submit",
    **dict.fromkeys(["squeue", "status"], "jobs"),
}
"""The verbs of other tools whose lines do not carry over, each with the words to suggest in its place."""
