"""The sources of ADD that lie on other machines: files on web servers, and git repositories.

The node itself fetches them, with the user's proxy, certificates and git logins.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from sifman.base.errors import NotFoundError, SifmanError
from sifman.base.files import private_opener, read_range, remove_tree
from sifman.base.programs import find_program, run_command
from sifman.base.reference import WebAddress
from sifman.base.text import excerpt, without_login
from sifman.builder.dockerfile.faults import InstructionError
from sifman.builder.dockerfile.steps import Download, GitCheckout
from sifman.images.session import Session
from sifman.registry.access import require_online
from sifman.registry.transport import Transport
from sifman.registry.urls import host_of
from sifman.registry.web_file import WebFile

_GIT_SECONDS = 3600
_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


class RemoteSources:
    """Asks what an address stands for while a build is planned, and fetches that when its step runs."""

    def __init__(self, session: Session) -> None:
        self._session = session

    # Files.

    def version_of_file(self, url: str) -> str:
        """Return the server's own version of a file, or else the hash of its content."""
        with self._opened(url) as file:
            if file.version:
                return f"{file.version} {file.size}"
            digest = hashlib.sha256()
            for piece in file.pieces(0):
                digest.update(piece.data)
            return digest.hexdigest()

    def download(self, source: Download, path: Path) -> None:
        """Write the file to `path`. As in Docker, only its owner can read it."""
        with self._opened(source.url) as file, open(path, "x+b", opener=private_opener) as output:
            for piece in file.pieces(0):
                output.seek(piece.offset)
                output.write(piece.data)
            size = output.truncate()
            if not source.checksum:
                return
            digest = hashlib.new(source.checksum.partition(":")[0])
            for chunk in read_range(output, 0, size):
                digest.update(chunk)
        if (found := f"{digest.name}:{digest.hexdigest()}") != source.checksum:
            problem = f"{excerpt(without_login(source.url))} has the checksum {found}, not {source.checksum}"
            raise InstructionError(problem, code="wrong-checksum")

    @contextmanager
    def _opened(self, url: str) -> Iterator[WebFile]:
        session = self._session
        require_online(session.settings, f"ADD must reach {host_of(url)}")
        with closing(Transport(session.settings, session.environ)) as transport:
            # The recipe has chosen this address, and any of its RUN lines could fetch it without TLS too.
            transport.insecure_hosts.update([host_of(url).lower()] if url.startswith("http:") else ())
            try:
                yield WebFile(WebAddress(url), transport, may_be_page=True)
            except NotFoundError as error:
                raise InstructionError(without_login(str(error)), error.hint, code=error.code) from error

    # Repositories.

    def commit_of(self, url: str, reference: str) -> str:
        """Return the commit of a branch or a tag. A commit's full name needs no question."""
        if _COMMIT.fullmatch(reference):
            return reference
        # The first is the commit behind an annotated tag.
        names = [f"refs/tags/{reference}^{{}}", f"refs/tags/{reference}", f"refs/heads/{reference}"]
        names += [f"refs/{reference}", reference]
        listing = self._git(url, "ls-remote", "--", url, *names)
        commits = {name: commit for commit, _, name in (line.partition("\t") for line in listing.splitlines())}
        if commit := next((commits[name] for name in names if name in commits), None):
            return commit
        raise InstructionError(
            f"{excerpt(without_login(url))} has no branch or tag {excerpt(reference)}",
            "a commit's full name, if it is a commit",
        )

    def check_out(self, source: GitCheckout, folder: Path) -> None:
        """Write the commit's files, and those of its submodules, to an empty folder."""

        def git(*arguments: str) -> None:
            self._git(source.url, "-C", str(folder), *arguments)

        git("init", "--quiet", "--template=")
        git("remote", "add", "--", "origin", source.url)
        try:
            git("fetch", "--quiet", "--depth=1", "origin", source.commit)
        except InstructionError:  # an old or a plain web server hands out only whole branches
            git("fetch", "--quiet", "--tags", "origin")
        git("checkout", "--quiet", source.commit)
        git("submodule", "--quiet", "update", "--init", "--recursive")
        if source.keeps_git_folder:
            git("remote", "set-url", "--", "origin", re.sub(r"^(https?://)[^/]*@", r"\1", source.url))
            (folder / ".git/FETCH_HEAD").unlink(missing_ok=True)
            return
        remove_tree(folder / ".git")
        for pointer in list(folder.rglob(".git")):  # each submodule has a file of that name
            pointer.unlink()

    def _git(self, url: str, *arguments: str) -> str:
        """Return the output of a git command that works on the repository at `url`."""
        session, shown = self._session, excerpt(without_login(url))
        require_online(session.settings, f"ADD must reach {shown}")
        git = find_program("git", session.environ)
        if not git:
            raise SifmanError(f"ADD needs git for {shown}", "module load git", code="missing-program")
        environ = {name: value for name, value in session.environ.items() if name not in ("GIT_DIR", "GIT_WORK_TREE")}
        # The user's own settings must not change the files.
        argv = [git, "-c", "core.autocrlf=false", "-c", "core.hooksPath=/dev/null", *arguments]
        result = run_command(argv, _GIT_SECONDS, env={**environ, "GIT_TERMINAL_PROMPT": "0"}, umask=0o022)
        if result.status != 0:
            cause = next((line for line in result.err.splitlines() if line.startswith("fatal:")), result.last_message)
            raise InstructionError(f"git cannot fetch {shown}: {without_login(cause)}", code="build-step-failed")
        return result.out
