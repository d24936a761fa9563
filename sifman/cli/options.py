"""Options that several verbs share, so that each has one name and one meaning."""

import click

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
platform = click.option(
    "--platform", metavar="PLATFORM", help="linux/amd64, linux/arm64 or linux/ppc64le; by default this machine's."
)
share = click.option("--share", is_flag=True, help="Let an image that needs a login into the shared store.")
