"""A Python package index on loopback, and the packages that tests put into it."""

import base64
import functools
import gzip
import hashlib
import re
import shutil
import zipfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import SimpleHTTPRequestHandler
from pathlib import Path

from tests.lab.images import file, tar
from tests.lab.servers import serving
from tests.lab.tools import WHEELS

# A build backend that needs no other package. The module that it makes says in which system it was built.
_BACKEND = """\
import zipfile
def build_wheel(folder, config_settings=None, metadata_directory=None):
    name, version = open("PKG-INFO").read().split()[3:6:2]
    {preamble}
    info, wheel = f"{{name}}-{{version}}.dist-info", f"{{name}}-{{version}}-py3-none-any.whl"
    files = {{
        f"{{name}}.py": f"BUILT_IN = {{open('/etc/os-release').read().strip()!r}}",
        f"{{info}}/METADATA": open("PKG-INFO").read(),
        f"{{info}}/WHEEL": "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n",
    }}
    files[f"{{info}}/RECORD"] = "".join(f"{{path}},,\\n" for path in [*files, f"{{info}}/RECORD"])
    with zipfile.ZipFile(f"{{folder}}/{{wheel}}", "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return wheel
"""


def wheel_files(name, version, requires=(), *, files=None, script=None, tag="py3-none-any"):
    """The files of a package. Its module has its version, and a function `main` that prints it."""
    info = f"{name}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    module = f"VERSION = {version!r}\ndef main(): print({name!r}, VERSION)\n"
    members = {
        **({f"{name}/__init__.py": module} if files is None else files),
        f"{info}/METADATA": metadata + "".join(f"Requires-Dist: {item}\n" for item in requires),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{script}\n" if script else "",
    }
    return {**members, f"{info}/RECORD": "".join(f"{path},,\n" for path in (*members, f"{info}/RECORD"))}


def source_files(name, version, preamble=""):
    """The files of a project that has no wheel. `preamble` is a line that its build runs first."""
    return {
        "PKG-INFO": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        "pyproject.toml": '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n',
        "backend.py": _BACKEND.format(preamble=preamble),
    }


@dataclass
class PackageIndex:
    folder: Path
    host: str = ""
    login: str = ""
    """USER:PASSWORD, if the index is to ask for that."""
    requests: list = field(default_factory=list)

    @property
    def url(self):
        return f"http://{self.login + '@' if self.login else ''}{self.host}/simple"

    def add(self, name, version, requires=(), **options):
        """Publish a wheel, and return its path."""
        path = self.folder / f"{name}-{version}-{options.get('tag', 'py3-none-any')}.whl"
        with zipfile.ZipFile(path, "w") as archive:
            for member, text in wheel_files(name, version, requires, **options).items():
                archive.writestr(member, text)
        return path

    def add_source(self, name, version, preamble=""):
        members = (
            file(f"{name}-{version}/{path}", text) for path, text in source_files(name, version, preamble).items()
        )
        (self.folder / f"{name}-{version}.tar.gz").write_bytes(gzip.compress(tar(*members)))

    def add_setuptools(self):
        shutil.copy(next(WHEELS.glob("setuptools-*.whl")), self.folder)
        self.add("wheel", "1", files={})  # an old pip still asks for it

    def page(self, project):
        files = [path for path in self.folder.iterdir() if _normalised(path.name.partition("-")[0]) == project]
        return "".join(f'<a href="/{path.name}#sha256={sha256_of(path)}">{path.name}</a>' for path in files)


def sha256_of(path):
    return _sha256_at(path, path.stat().st_mtime_ns)


@functools.cache
def _sha256_at(path, modified):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _normalised(name):
    return re.sub(r"[-_.]+", "-", name).lower()


class _Handler(SimpleHTTPRequestHandler):
    def __init__(self, index, *arguments):
        self.index = index
        super().__init__(*arguments, directory=index.folder)

    def send_head(self):
        self.index.requests.append(self.path)
        expected = f"Basic {base64.b64encode(self.index.login.encode()).decode()}"
        if self.index.login and self.headers["Authorization"] != expected:
            return self.send_error(401)
        project = re.fullmatch(r"/simple/([^/]+)/", self.path)
        page = self.index.page(project[1]).encode() if project else b""
        if not page:
            return super().send_head()
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", str(len(page)))
        self.end_headers()
        self.wfile.write(page)
        return None

    def copyfile(self, source, output):
        with suppress(ConnectionError):  # uv hangs up once it has a wheel's metadata
            super().copyfile(source, output)

    def log_message(self, *_):
        pass


@contextmanager
def package_index(folder):
    folder.mkdir(exist_ok=True)
    index = PackageIndex(folder)
    with serving(functools.partial(_Handler, index)) as server:
        index.host = f"127.0.0.1:{server.server_port}"
        yield index
