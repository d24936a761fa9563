"""A project folder with a Dockerfile, and the web server and git repository that ADD takes from."""

import functools
import os
import subprocess
from http.server import SimpleHTTPRequestHandler

import pytest

from tests.lab.servers import serving


class Dockerfile:
    """Writes and builds one person's Dockerfile, whose image is called app."""

    def __init__(self, person, base):
        self.person, self.base = person, base
        self.folder = person.folder(person.home / "app")

    def write(self, name, content, mode=0o644):
        return self.person.write(self.folder / name, content, mode)

    def build(self, lines=None, *options, **expectations):
        """Build these lines, after a FROM of the base unless they have one; or else the last lines again."""
        if lines is not None:
            self.write("Dockerfile", lines if "FROM " in lines else f"FROM {self.base}\n{lines}")
        return self.person("build", "app", *options, **expectations)

    def steps_run(self, lines=None, *options, **expectations):
        """Build, and return the numbers of the lines whose steps did not come from the cache."""
        said = self.build(lines, *options, **expectations).stderr.splitlines()
        steps = [line.partition(", line ")[2] for line in said if line.startswith(f"sifman: {self.folder}/")]
        return [int(step.partition(":")[0]) for step in steps if not step.endswith("(cached)") and "failed" not in step]

    def read(self, *paths):
        return self.person("run", "app", "cat", *paths).stdout

    def cache_files(self):
        return sorted((self.person.home / ".local/share/sifman/steps").iterdir())


@pytest.fixture
def app(user, image):
    """That of an ordinary account, which has no range of ids whatever the machine offers."""
    user.setup = "mount --bind /dev/null /etc/subuid"
    return Dockerfile(user, image)


class _Handler(SimpleHTTPRequestHandler):
    """Serves files. For tool.git it is a real git server, and for any other repository a plain web server."""

    def do_GET(self):
        if self.path.startswith("/tool.git/"):
            self.do_POST()
        else:
            super().do_GET()

    def do_POST(self):
        path, _, query = self.path.partition("?")
        request = {"REQUEST_METHOD": self.command, "PATH_INFO": path, "QUERY_STRING": query}
        request |= {"CONTENT_TYPE": self.headers["Content-Type"] or "", "GIT_PROTOCOL": "version=2"}
        request |= {"GIT_PROJECT_ROOT": self.directory, "GIT_HTTP_EXPORT_ALL": "1", "PATH": os.environ["PATH"]}
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        reply = subprocess.check_output(["git", "http-backend"], input=body, env=request)
        self.wfile.write(b"HTTP/1.0 200 OK\r\n" + reply)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def web(tmp_path):
    """A folder, and the address at which it is served."""
    folder = tmp_path / "web"
    folder.mkdir()
    with serving(functools.partial(_Handler, directory=folder)) as server:
        yield folder, f"http://127.0.0.1:{server.server_port}"


@pytest.fixture
def commit(web, tmp_path):
    """Commits files to the repository that the web server has as tool.git, and returns the commit's name."""
    work, bare = tmp_path / "tool", web[0] / "tool.git"

    def git(*arguments, folder=work):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        return subprocess.check_output(["git", *identity, "-C", folder, *arguments], text=True).strip()

    git("init", "-q", "-b", "main", work, folder=tmp_path)
    git("init", "-q", "-b", "main", "--bare", bare, folder=tmp_path)

    def add(files, tag=None):
        for name, text in files.items():
            (work / name).parent.mkdir(exist_ok=True)
            (work / name).write_text(text)
        git("add", ".")
        git("commit", "-q", "-m", "change")
        if tag:
            git("tag", "-a", "-m", tag, tag)
        git("push", "-q", "--tags", bare, "main")
        git("update-server-info", folder=bare)
        return git("rev-parse", "HEAD")

    return add
