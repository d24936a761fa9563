"""Print, as JSON, what programs may rely on in the sifman that this Python imports."""

import dataclasses
import inspect
import json

import click

import sifman
from sifman.base.settings import KEYS
from sifman.cli.verbs import sifman as top


def commands(command, path):
    """Yield each command's name with the spellings of its options. One that takes a value ends in =."""
    options = [item for item in command.params if isinstance(item, click.Option)]
    yield path, [f"{flag}{'' if item.is_flag else '='}" for item in options for flag in item.opts + item.secondary_opts]
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from commands(command.get_command(context, name), f"{path} {name}")


def parameters(function):
    signature = inspect.signature(function)
    bare = [item.replace(annotation=item.empty) for item in signature.parameters.values()]
    return [f"{item.kind.name.lower()} {item}" for item in bare]


def interface():
    public = {name: getattr(sifman, name) for name in sifman.__all__}
    return {
        "names": sifman.__all__,
        "functions": {name: parameters(item) for name, item in public.items() if inspect.isfunction(item)},
        "records": {name: parameters(item) for name, item in public.items() if dataclasses.is_dataclass(item)},
        "commands": dict(commands(top, "sifman")),
        "settings": list(KEYS),
    }


if __name__ == "__main__":
    print(json.dumps(interface(), indent=1))
