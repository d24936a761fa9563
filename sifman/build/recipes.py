"""Finding a recipe, and telling its kind."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from sifman.base.errors import NotFoundError, SifmanError
from sifman.base.folders import RECIPES
from sifman.base.log import logger
from sifman.base.text import excerpt, format_list
from sifman.base.textfile import read_text

Kind = Literal["pip", "conda", "definition", "dockerfile"]
_IN_A_FOLDER = ("dockerfile", "containerfile", "apptainer.def", "singularity", "environment.yml", "environment.yaml")


@dataclass(frozen=True)
class Recipe:
    file: Path
    kind: Kind
    text: str

    @property
    def default_name(self) -> str:
        is_generic = self.file.name.lower() in (*_IN_A_FOLDER, "requirements.txt")
        name = self.file.parent.name if is_generic else re.sub(r"(?i)^dockerfile\.|\.\w+$", "", self.file.name)
        return re.sub(r"[^a-z0-9_.]+", "-", name.lower()).strip("-._") or "image"


def shipped() -> list[str]:
    return sorted(folder.name for folder in RECIPES.iterdir() if folder.is_dir() and _in_folder(folder))


def find_recipe(text: str) -> Recipe:
    """A file, a folder with one, or the name of one that ships with sifman."""
    path = Path(os.path.abspath(text))
    file = path if path.is_file() else _in_folder(path) if path.is_dir() else None
    file = file or (_in_folder(RECIPES / text.lower()) if text.lower() in shipped() else None)
    if not file:
        problem = "holds no Dockerfile, Apptainer.def or environment.yml" if path.is_dir() else "is no file"
        raise NotFoundError(
            f"{excerpt(text)} {problem}, nor one of sifman's recipes: {format_list(shipped())}", code="no-such-recipe"
        )
    content = read_text(file)
    kind = _kind(file, content)
    if "\N{NO-BREAK SPACE}" in content and kind != "pip":
        logger.warning("%s has non-breaking spaces, as from a web page; they are read as spaces", file)
    return Recipe(file, kind, content.replace("\N{NO-BREAK SPACE}", " "))


def _in_folder(folder: Path) -> Path | None:
    files = {path.name.lower(): path for path in folder.iterdir() if path.is_file()}
    return next((files[name] for name in _IN_A_FOLDER if name in files), None)


def _kind(file: Path, content: str) -> Kind:
    name = file.name.lower()
    if name.endswith((".yml", ".yaml")):
        return "conda"
    if re.search(r"(?im)^\s*bootstrap\s*:", content) or name.endswith(".def"):
        return "definition"
    if re.search(r"(?im)^\s*from\s+\S", content) or "dockerfile" in name or "containerfile" in name:
        return "dockerfile"
    if name.endswith((".txt", ".in")):
        return "pip"
    raise SifmanError(
        f"{file} is not a Dockerfile, a definition file, an environment.yml or a requirements.txt",
        code="unknown-recipe-kind",
    )
