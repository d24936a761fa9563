"""Small shared libraries, each with one function that returns a text, and a program that prints what it returns."""

import subprocess
from pathlib import Path

_LIBRARY = "extern const char *{inner}(void); const char *{name}(void) {{ return {result}; }}"
_PROGRAM = "#include <stdio.h>\nconst char *%s(void); int main(void) { return puts(%s()) < 0; }"


def _compile(source, output, *flags):
    output.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(
        ["gcc", "-xc", "-", "-xnone", "-o", output, "-Wl,--no-as-needed", *flags], input=source.encode(), check=True
    )
    return output


def library(path, function, text=None, *, calls=None, links=(), version=None, soname=None):
    """It returns `text`, or else what the function `calls` does. Its soname ends with the first number."""
    stem, _, numbers = path.name.partition(".so.")
    soname = soname or f"{stem}.so.{numbers.partition('.')[0]}"
    source = _LIBRARY.format(name=function, inner=calls or "unused", result=f"{calls}()" if calls else f'"{text}"')
    flags = ["-shared", "-fPIC", f"-Wl,-soname,{soname}", *links, *(f"-Wl,-rpath,{Path(it).parent}" for it in links)]
    if version:
        path.parent.mkdir(parents=True, exist_ok=True)
        (script := path.with_name("versions")).write_text(f"{version} {{ global: *; }};")
        flags.append(f"-Wl,--version-script={script}")
    _compile(source, path, *flags)
    if soname != path.name:
        path.with_name(soname).unlink(missing_ok=True)
        path.with_name(soname).symlink_to(path.name)
    return path


def library_for_newer_glibc(path, function, text):
    """It needs GLIBC_2.99, as one from a far newer distribution would."""
    future = library(path.parent / "future/libc.so.6", "new_function", text, version="GLIBC_2.99")
    soname = path.name
    source = _LIBRARY.format(name=function, inner="new_function", result="new_function()")
    return _compile(source, path, "-shared", "-fPIC", "-nostdlib", f"-Wl,-soname,{soname}", future)


def program(path, function, linked, rpath=None):
    flags = [f"-Wl,--disable-new-dtags,-rpath,{rpath}"] if rpath else []
    return _compile(_PROGRAM % (function, function), path, linked, *flags)
