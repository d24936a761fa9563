"""`python -m sifman`, which released job scripts call."""

from sifman.cli.main import main

main()
