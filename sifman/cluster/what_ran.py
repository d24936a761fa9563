"""What a job runs, as its log and its record tell it, and the command that runs it again. Neither holds a secret."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from sifman.base.files import hash_of_file
from sifman.base.text import without_login
from sifman.images.local import LocalImage
from sifman.launch.explanation import pastable
from sifman.launch.variables import identity_variables
from sifman.scheduler.log_header import LogHeader

_ADDRESS_WITH_PASSWORD = re.compile(r"://[^/:\s]*:[^/\s]*@")


@dataclass(frozen=True)
class NamedImage:
    """The image that the user has named for a job. A text that does not apply is empty."""

    image: str
    digest: str
    """That of the stored image, or for an environment that of its package layer."""
    lock: str
    """The digest of an environment's lock file."""

    @classmethod
    def of(cls, image: LocalImage) -> NamedImage:
        """Return the facts of an image as it is before sifman packs anything more into it for the job."""
        lock = hash_of_file(image.environment.project_file.with_suffix(".lock")) if image.environment else ""
        return cls(image=image.name, digest=image.top_digest, lock=lock and f"sha256:{lock}")

    @property
    def variables(self) -> dict[str, str]:
        """The variables that name the image inside its container."""
        return identity_variables(self.image, self.digest)

    def header(self, command: Sequence[str]) -> LogHeader:
        """Return the start of the log of a job that runs this command."""
        shown = shlex.join(map(without_password, command)) or "the image's own"
        return LogHeader(image=self.image, digest=self.digest, lock=self.lock, command=shown)


def without_password(word: str) -> str:
    """Return a word of a command without the login of any address in it that has a password."""
    return without_login(word) if _ADDRESS_WITH_PASSWORD.search(word) else word


def repeat_command(
    folder: str, *, flags: Sequence[str], run_flags: Sequence[str], image: str, command: Sequence[str]
) -> str:
    """Return the shell's line that submits a job again.

    A value of --env among the `run_flags` may be a secret, so the line takes it from the shell's variable of that name.
    """
    words = [*map(_shown, flags), *map(_without_value, run_flags), *map(_shown, [image, "--", *command])]
    return f"cd {pastable(folder)} && sifman submit {' '.join(words)}"


def _without_value(flag: str) -> str:
    if assignment := re.match(r"--env=(\w+)=(?!\{\}\Z)", flag):
        return f'--env={assignment[1]}="${{{assignment[1]}?}}"'
    return _shown(flag)


def _shown(word: str) -> str:
    return pastable(without_password(word))
