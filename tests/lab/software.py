"""Layers with real programs in them, taken from this machine."""

import functools
import importlib.metadata
import importlib.util
import marshal
import os
import re
import shutil
import struct
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import suppress
from pathlib import Path

from tests.lab.images import MTIME, file, folder, layer, symlink
from tests.lab.tools import MPI, PYTHON_2, missing, need

ACCOUNTS = [file("etc/passwd", "root:x:0:0:root:/root:/bin/sh\n"), file("etc/group", "root:x:0:\n")]
SITE_PACKAGES = f"usr/local/{sys.platlibdir}/{Path(sysconfig.get_path('stdlib')).name}/site-packages"
_OPTIONAL = ("debugpy", "jedi", "tzdata")
_UNWANTED = re.compile(r"test|tests|idlelib|tkinter|turtledemo|lib2to3|ensurepip|__pycache__|.*-packages|config-.*")


@functools.cache
def busybox():
    program = need("busybox")
    names = subprocess.run([program, "--list"], capture_output=True, text=True, check=True).stdout.split()
    links = [symlink(f"bin/{name}", "busybox") for name in names if name != "busybox"]
    return layer(
        folder("bin"),
        file("bin/busybox", Path(program).read_bytes(), 0o755),
        *links,
        symlink("usr/bin/env", "/bin/busybox"),
        file("etc/os-release", "ID=testimage\n"),
        *ACCOUNTS,
    )


@functools.cache
def shell():
    """This machine's shell and a few of its commands, for where there is no busybox."""
    programs = {f"bin/{name}": shutil.which(name) for name in ("sh", "cat", "ls", "env", "id", "uname")}
    return layer(*ACCOUNTS, *_with_libraries(programs))


@functools.cache
def python():
    """The running interpreter and its standard library, in /usr/local."""
    library = Path(sysconfig.get_path("stdlib"))
    target = f"usr/local/{getattr(sys, 'platlibdir', 'lib')}/{library.name}"
    return _interpreter("python3", sys.executable, library, target)


@functools.cache
def python_2():
    if not PYTHON_2.exists():
        missing("Python 2.7 is not installed: run make test")
    return _interpreter("python2", PYTHON_2 / "bin/python2.7", PYTHON_2 / "lib/python2.7", "usr/local/lib/python2.7")


def _interpreter(command, program, library, target):
    programs = {f"usr/local/bin/{command}": os.path.realpath(program)}
    modules = []
    for parent, folders, names in os.walk(library):
        folders[:] = sorted(name for name in folders if not _UNWANTED.fullmatch(name))
        for path in (Path(parent, name) for name in sorted(names)):
            inside = f"{target}/{path.relative_to(library)}"
            if path.suffix == ".so" and not path.name.startswith(("_tk", "_test")):
                programs[inside] = path
            elif path.suffix == ".py" and path.exists():
                modules.append(file(inside, path.read_bytes()))
    return layer(*modules, *_with_libraries(programs), symlink("usr/local/bin/python", command))


def _with_libraries(programs):
    """The programs, with their shared libraries in /lib and the loader where they expect it."""
    listing = subprocess.run(["ldd", *programs.values()], capture_output=True, text=True, check=False).stdout
    files = {f"lib/{Path(name).name}": path for name, path in re.findall(r"(\S+) => (/\S+)", listing)}
    files |= {path[1:]: path for path in re.findall(r"^\s+(/\S+) [(=]", listing, re.MULTILINE)}
    return [file(name, Path(path).read_bytes(), 0o755) for name, path in sorted({**files, **programs}.items())]


PYTHON_ENV = ["PATH=/usr/local/bin:/usr/bin:/bin", "LD_LIBRARY_PATH=/lib"]


@functools.cache
def packages(name):
    """A package of the running Python, with all that it needs, for the layer of `python`."""
    from packaging.requirements import Requirement  # noqa: PLC0415  (make demo runs without it)

    wanted, files = [name], {}
    for package in map(importlib.metadata.distribution, wanted):
        needed = (Requirement(text) for text in package.requires or ())
        names = (item.name for item in needed if not item.marker or item.marker.evaluate({"extra": ""}))
        wanted += [item for item in names if item not in wanted and item not in _OPTIONAL]
        files |= {str(path): path.locate() for path in package.files if not re.search(r"^\.\.|\.pyc$", str(path))}
    programs = {f"{SITE_PACKAGES}/{name}": path for name, path in files.items() if ".so" in name}
    plain = (file(f"{SITE_PACKAGES}/{name}", path.read_bytes()) for name, path in files.items() if ".so" not in name)
    return layer(*plain, *_with_libraries(programs))


@functools.cache
def compiled_pip():
    """pip and the standard library's bytecode, without which every start of pip would take seconds."""
    library, members = Path(sysconfig.get_path("stdlib")), []
    sources = {f"{Path(SITE_PACKAGES).parent}/{path.relative_to(library)}": path for path in _modules_in(library)}
    for path in importlib.metadata.distribution("pip").files:
        if not re.search(r"^\.\.|\.pyc$", str(path)):
            members.append(file(f"{SITE_PACKAGES}/{path}", path.locate().read_bytes()))
            sources[f"{SITE_PACKAGES}/{path}"] = path.locate()
    for inside, path in sources.items():
        if inside.endswith(".py"):
            with suppress(SyntaxError):
                code = marshal.dumps(compile(path.read_bytes(), f"/{inside}", "exec", dont_inherit=True))
                header = importlib.util.MAGIC_NUMBER + struct.pack("<III", 0, MTIME, path.stat().st_size)
                members.append(file(importlib.util.cache_from_source(inside), header + code))
    return layer(*members)


def _modules_in(library):
    for parent, folders, names in os.walk(library):
        folders[:] = [name for name in folders if not _UNWANTED.fullmatch(name)]
        yield from (Path(parent, name) for name in names if Path(parent, name).exists())


@functools.cache
def apt():
    """This machine's apt-get and dpkg, with no package installed and no source."""
    names = ("apt-get", "apt-config", "dpkg", "dpkg-deb", "dpkg-split", "tar")
    programs = {f"usr/bin/{name}": need(name) for name in names}
    programs |= {f"usr/lib/apt/methods/{name}": f"/usr/lib/apt/methods/{name}" for name in ("http", "store")}
    tables = [file(str(path)[1:], path.read_bytes()) for path in Path("/usr/share/dpkg").glob("*table")]
    folders = "etc/apt/apt.conf.d etc/apt/preferences.d var/lib/dpkg/updates var/lib/dpkg/info var/log/apt "
    folders += "var/lib/apt/lists/partial var/cache/apt/archives/partial"
    return layer(
        *_with_libraries(programs),
        *tables,
        *map(folder, folders.split()),
        file("var/lib/dpkg/status"),
        symlink("sbin/ldconfig", "/bin/true"),
    )


@functools.cache
def git():
    """This machine's git, for repositories on disk that have no submodules."""
    helpers = [symlink("usr/bin/git-upload-pack", "git"), file("usr/bin/git-submodule", "#!/bin/sh\n", 0o755)]
    return layer(*_with_libraries({"usr/bin/git": need("git")}), *helpers)


@functools.cache
def mpi_program(source):
    """/bin/ranks, compiled against a real MPICH."""
    if not MPI.exists():
        missing("MPICH is not installed: run make test")
    with tempfile.TemporaryDirectory() as work:
        flags = [f"-I{MPI}/include", f"-L{MPI}/lib", f"-Wl,-rpath,{MPI}/lib", "-lmpi", "-o", f"{work}/ranks"]
        subprocess.run(["gcc", "-xc", "-", *flags], input=source.encode(), check=True)
        return layer(*_with_libraries({"bin/ranks": f"{work}/ranks"}))


@functools.cache
def perl():
    """This machine's Perl, without its library. It is the loudest about a missing locale."""
    return layer(*_with_libraries({"bin/perl": need("perl")}))


@functools.cache
def locales(*names, archived=False):
    """Real locales, such as C.UTF-8: each in a folder, or all in glibc's archive."""
    with tempfile.TemporaryDirectory() as work:
        (top := Path(work, "usr/lib/locale")).mkdir(parents=True)
        for name in names:
            form = [] if archived else ["--no-archive"]
            source = ["-i", name.partition(".")[0], "-f", "UTF-8"]
            subprocess.run([need("localedef"), f"--prefix={work}", *form, *source, name], check=True)
        return layer(
            *(file(str(path.relative_to(work)), path.read_bytes()) for path in top.rglob("*") if path.is_file())
        )


@functools.cache
def libc():
    """The parts of this machine's that the driver's libraries, conda's programs and uv expect of an image."""
    names = ("libm.so.6", "libdl.so.2", "librt.so.1", "libpthread.so.0", "libutil.so.1", "libgcc_s.so.1")
    known = dict(re.findall(r"(\S+) \(.*64.*\) => (\S+)", subprocess.check_output(["/sbin/ldconfig", "-p"], text=True)))
    return layer(*_with_libraries({f"lib/{name}": known[name] for name in names}))
