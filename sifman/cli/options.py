"""Options that several verbs share, so that each has one name and one meaning."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import click

from sifman.base.amounts import parse_period, parse_size

Command = TypeVar("Command", bound=Callable[..., Any])


class _Amount(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """A size or a period. With a plain function as the type, click 8.1 would drop the text of its error."""

    def __init__(self, name: str, parse: Callable[[str], int]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        try:
            return self._parse(str(value))
        except ValueError as error:
            self.fail(str(error), param, ctx)


def together(*decorators: Callable[[Any], Any]) -> Callable[[Command], Command]:
    """Return one decorator that applies several options, in the order given."""

    def decorate(function: Command) -> Command:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


SIZE, PERIOD = _Amount("size", parse_size), _Amount("period", parse_period)


as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
platform = click.option(
    "--platform", metavar="PLATFORM", help="linux/amd64, linux/arm64 or linux/ppc64le; by default this machine's."
)
share = click.option("--share", is_flag=True, help="Let an image that needs a login into the shared store.")
locked = click.option("--locked", is_flag=True, help="Refuse an environment whose lock file would have to change.")


packing = together(
    click.option(
        "-j",
        "--jobs",
        type=click.IntRange(1, 256),
        metavar="N",
        help="Threads; by default the job's CPUs, or at most 4.",
    ),
    click.option(
        "--compression",
        type=click.Choice(["fast", "small"], case_sensitive=False),
        help="small makes a smaller SIF, more slowly.",
    ),
)
node = together(
    click.option("--driver", metavar="VERSION", help="Judge for this driver, such as 535.104.05."),
    click.option("--gpu", metavar="MODEL", help="Judge for this GPU, such as A100, 8.0, MI250X or gfx90a."),
    click.option("--cpu", type=click.Choice(["intel", "amd"], case_sensitive=False), help="Judge for this CPU."),
    click.option("--for-partition", "partition", metavar="NAME", help="Judge for a partition from sifman survey."),
)
