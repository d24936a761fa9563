"""The table of recipe kinds, and finding, naming and planning a recipe by it.

A new kind is a module with a function `plan`, and a row in `KINDS`.
"""

from __future__ import annotations

import os
import re
from pathlib import Path

from sifman.base.errors import NotFoundError, SifmanError
from sifman.base.folders import RECIPES
from sifman.base.log import logger
from sifman.base.text import excerpt, format_list
from sifman.base.textfile import read_text, with_plain_spaces
from sifman.builder import apt, conda, conda_lock, definition, pip
from sifman.builder.dockerfile import plan as dockerfile
from sifman.builder.planning import BuildPlan, PlanInputs, Recipe, RecipeKind
from sifman.images.resolve import alias_name

_CURLY_QUOTE = re.compile("[\u201c\u201d\u201e]|(?<!\\w)[\u2018\u2019]")
"""Any double one, and a single one that is not an apostrophe."""


def _name_after_file(recipe: Recipe) -> str:
    """Return a name made of the file's, or of its folder's if the file is called what such files usually are."""
    usual_names = [name.lower() for kind in KINDS for name in kind.names_in_folder]
    if recipe.file.name.lower() in (*usual_names, "requirements.txt", "packages.txt", "conda-lock.yml"):
        name = recipe.file.parent.name
    else:
        name = re.sub(r"(?i)^dockerfile\.|\.\w+$", "", recipe.file.name)
    return re.sub(r"[^a-z0-9_.]+", "-", name.lower()).strip("-._") or "image"


KINDS = (
    RecipeKind(
        title="a lock file of conda",
        name_pattern=r"conda-lock\.ya?ml$",
        text_pattern=f"{conda_lock.EXPLICIT_PATTERN}|{conda_lock.CONDA_LOCK_PATTERN}",
        default_name=_name_after_file,
        takes_base=True,
        plan=conda.plan_locked,
    ),
    RecipeKind(
        title="an environment.yml",
        name_pattern=r"\.ya?ml$",
        names_in_folder=("environment.yml", "environment.yaml"),
        default_name=lambda recipe: alias_name(conda.read_environment(recipe).name or "") or _name_after_file(recipe),
        takes_base=True,
        plan=conda.plan,
    ),
    RecipeKind(
        title="a definition file",
        name_pattern=r"\.def$",
        text_pattern=r"(?im)^[^\S\n]*bootstrap\s*:",
        names_in_folder=("Apptainer.def", "Singularity"),
        default_name=_name_after_file,
        plan=definition.plan,
    ),
    RecipeKind(
        title="a Dockerfile",
        name_pattern=r"dockerfile|containerfile",
        text_pattern=r"(?im)^[^\S\n]*from\s+\S",
        names_in_folder=("Dockerfile", "Containerfile"),
        default_name=_name_after_file,
        has_stages=True,
        plan=dockerfile.plan,
    ),
    RecipeKind(
        title="a requirements.txt",
        name_pattern=r"\.(txt|in)$",
        default_name=None,
        takes_base=True,
        takes_packages=True,
        is_passed_on=True,
        plan=pip.plan,
    ),
)
"""A file is of the first kind that recognises it. Of several recipes in one folder, that of the last kind is built."""


def shipped_recipes() -> list[str]:
    """Return the names of the recipes that ship with sifman."""
    return sorted(folder.name for folder in RECIPES.iterdir() if folder.is_dir() and _recipe_in(folder))


def find_recipe(argument: str) -> Recipe:
    """Return the recipe that RECIPE means: a file, a folder with one, or the name of one that ships with sifman."""
    file = _file_of(argument)
    text = read_text(file)
    kind = _kind_of(file, text)
    logger.debug("reading %s as %s", file, kind.title)
    if "\N{NO-BREAK SPACE}" in text and not kind.is_passed_on:
        logger.warning("%s has non-breaking spaces, as from a web page; they are read as spaces", file)
    _note_curly_quotes(file, text)
    return Recipe(file=file, kind=kind, text=with_plain_spaces(text))


def _note_curly_quotes(file: Path, text: str) -> None:
    """Warn of quotes that a word processor has bent. They stay, because a label or a message may really have them."""
    lines = enumerate(text.split("\n"), 1)
    numbers = [str(number) for number, line in lines if _CURLY_QUOTE.search(line) and not line.lstrip().startswith("#")]
    if numbers:
        place = f"line{'s' if len(numbers) > 1 else ''} {format_list(numbers)}"
        logger.warning("%s has curly quotes in %s, as from a web page; they do not count as quotes", file, place)


def default_name(recipe: Recipe | None) -> str:
    """Return what to call the image if the user has not said."""
    if not recipe or not recipe.kind.default_name:
        raise SifmanError("the new image needs a name", "--name NAME", code="missing-option")
    return recipe.kind.default_name(recipe)


def plan_build(recipe: Recipe | None, inputs: PlanInputs) -> BuildPlan:
    """Return the plan for a recipe, or for the packages of --pip and --apt if there is no recipe."""
    options = inputs.options
    if (options.target or options.secrets or not options.has_network) and not (recipe and recipe.kind.has_stages):
        raise SifmanError("--target, --secret and --network none go with a Dockerfile", code="conflicting-options")
    if options.apt_packages and recipe and not recipe.kind.takes_base:
        raise SifmanError(f"{recipe.file} has its own steps, so --apt cannot add any", code="conflicting-options")
    if not recipe:
        return pip.plan(None, inputs) if options.packages else apt.plan_alone(inputs)
    if options.packages and not recipe.kind.takes_packages:
        raise SifmanError("--pip goes with --from IMAGE, not with a recipe of another kind", code="conflicting-options")
    if options.base and not recipe.kind.takes_base:
        raise SifmanError(
            f"{recipe.file} names its own base, so --from cannot",
            "--build-arg, if it has an argument",
            code="conflicting-options",
        )
    return recipe.kind.plan(recipe, inputs)


def _file_of(argument: str) -> Path:
    path = Path(os.path.abspath(argument))
    if path.is_file():
        return path
    if path.is_dir() and (file := _recipe_in(path)):
        return file
    if argument.lower() in shipped_recipes() and (file := _recipe_in(RECIPES / argument.lower())):
        return file

    expected = [kind.names_in_folder[0] for kind in reversed(KINDS) if kind.names_in_folder]
    problem = f"holds no {_alternatives(expected)}" if path.is_dir() else "is no file"
    raise NotFoundError(
        f"{excerpt(argument)} {problem}, nor one of sifman's recipes: {format_list(shipped_recipes())}",
        code="no-such-recipe",
    )


def _recipe_in(folder: Path) -> Path | None:
    files = {path.name.lower(): path for path in folder.iterdir() if path.is_file()}
    names = (name.lower() for kind in reversed(KINDS) for name in kind.names_in_folder)
    return next((files[name] for name in names if name in files), None)


def _kind_of(file: Path, text: str) -> RecipeKind:
    for kind in KINDS:
        if re.search(kind.name_pattern, file.name.lower()):
            return kind
        if kind.text_pattern and re.search(kind.text_pattern, text):
            return kind
    raise SifmanError(f"{file} is not {_alternatives([kind.title for kind in KINDS])}", code="unknown-recipe-kind")


def _alternatives(names: list[str]) -> str:
    return f"{', '.join(names[:-1])} or {names[-1]}"
