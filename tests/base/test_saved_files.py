"""Every kind of file means the same however it was saved, or else an error or a warning says why not."""

import re
from pathlib import Path

import pytest

from sifman.base import limits
from sifman.base.settings_file import set_setting
from sifman.base.textfile import encoded_like
from sifman.base.toml import parse_toml
from sifman.container.service.profiles import Profile, read_profile
from tests.lab.errors import fails
from tests.lab.user_files import KINDS

NO_BREAK_SPACE = "\N{NO-BREAK SPACE}"
VARIATIONS = {
    "Windows line ends": lambda text: text.replace("\n", "\r\n"),
    "bare carriage returns": lambda text: text.replace("\n", "\r"),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "big-endian UTF-16": lambda text: f"\N{BYTE ORDER MARK}{text}".encode("utf-16-be"),
    "no final newline": lambda text: text.rstrip("\n"),
    "blanks at line ends": lambda text: text.replace("\n", " \t\n"),
    "tabs between words": lambda text: re.sub(r"(?<=\S) +", "\t", text),
    "tabs as indents": lambda text: re.sub(r"(?m)^ +", lambda spaces: "\t" * len(spaces[0]), text),
    "no-break spaces": lambda text: text.replace(" ", NO_BREAK_SPACE),
}
_YAML = [title for title, kind in KINDS.items() if kind.file_name.endswith((".yml", ".yaml"))]
REFUSED = {
    ("batch script", "UTF-16"): ("unreadable-script", "UTF-16"),
    ("batch script", "big-endian UTF-16"): ("unreadable-script", "UTF-16"),
    ("sifman.lock", "no-break spaces"): ("invalid-json", "line 2"),
    ("catalogue", "no-break spaces"): ("invalid-json", "line 2"),
    ("shpc's container.yaml", "tabs between words"): ("invalid-shpc-file", "line 4", r"'\t'"),
    ("shpc's container.yaml", "tabs as indents"): ("invalid-shpc-file", "line 4", r"'\t'"),
    **{(title, "tabs as indents"): ("invalid-recipe", r"'\t'") for title in _YAML if not title.startswith("shpc")},
}
"""The code and the facts of the error, where the file's own format forbids a variation."""
MEANINGFUL = {("lines of a sweep", "blanks at line ends")}
"""A line of a sweep keeps all its spaces."""


def read(title, content):
    return KINDS[title].read(KINDS[title].save(Path.cwd(), content))


def _cases():
    """Yield each kind with each variation that changes its sample's bytes, but not what the sample says."""
    for title, kind in KINDS.items():
        for variation, vary in VARIATIONS.items():
            if vary(kind.sample(2)) != kind.sample(2) and (title, variation) not in MEANINGFUL:
                yield title, variation


@pytest.mark.parametrize("title", KINDS)
def test_the_last_entry_of_a_sample_counts(title):
    """Otherwise the comparisons below would prove nothing. Of a batch script, only the start is of interest."""
    sample = KINDS[title].sample
    other = sample(2).replace("-p gpu", "-p cpu") if title == "batch script" else sample(1)
    assert read(title, sample(2)) != read(title, other)


@pytest.mark.parametrize(("title", "variation"), list(_cases()))
def test_a_file_means_the_same_however_it_is_saved(title, variation):
    text = KINDS[title].sample(2)
    if (title, variation) in REFUSED:
        with fails(*REFUSED[title, variation], KINDS[title].file_name):
            read(title, VARIATIONS[variation](text))
    else:
        assert read(title, VARIATIONS[variation](text)) == read(title, text)


@pytest.mark.parametrize("variation", ["Windows line ends", "bare carriage returns", "byte-order mark", "UTF-16"])
def test_an_edited_file_is_saved_as_it_was(variation):
    def saved(text):
        content = VARIATIONS[variation](text)
        return content.encode() if isinstance(content, str) else content

    assert encoded_like(saved("é\n"), "é\nb\n") == saved("é\nb\n")


@pytest.mark.parametrize(
    "title",
    ["site file", "policy", "preset", "service profile", "environment.yml as a recipe", "shpc's container.yaml"],
)
def test_keys_may_have_capitals(title):
    text = KINDS[title].sample(2)
    with_capitals = re.sub(r"(?m)^\[?[a-z_]+(?=[] .:])", lambda key: key[0].upper(), text)
    assert with_capitals != text
    assert read(title, with_capitals) == read(title, text)


@pytest.mark.parametrize(
    "title", ["pyproject.toml", "requirements.txt as a recipe", "environment.yml of an environment", "definition file"]
)
def test_a_files_name_may_have_capitals(title, tmp_path):
    kind = KINDS[title]
    file = kind._replace(file_name=kind.file_name.upper()).save(tmp_path, kind.sample(2))
    assert kind.read(file) == read(title, kind.sample(2))


def test_a_shipped_profiles_name_may_have_capitals():
    assert read_profile("Jupyter.TOML", {}) == read_profile("jupyter", {})


@pytest.mark.parametrize(
    ("title", "text", "facts"),
    [
        ("preset", 'binds = ["/a"]\nBinds = ["/b"]', ["line 1", "'binds'", "'Binds'"]),
        ("service profile", 'mounts = ["/a"]\nbinds = ["/b"]', ["line 1", "'mounts'", "'binds'"]),
        ("sifman.toml", '[environments.a]\nbase = "a"\nBase = "b"', ["[environments.a]", "'base'", "'Base'"]),
        ("environment.yml as a recipe", "dependencies: [a]\ndependencies: [b]", ["line 1", "'dependencies'", "line 2"]),
        ("pyproject.toml", '[project]\nDependencies = ["a"]', ["'Dependencies'"]),
        ("batch script", "#!/bin/sh\n#sbatch -N 2", ["line 2", "#SBATCH"]),
    ],
)
def test_a_line_that_does_not_count_is_warned_of(title, text, facts, caplog):
    read(title, text)
    assert [fact for fact in facts if fact not in caplog.text] == []


@pytest.mark.parametrize(
    ("title", "text", "code", "fact"),
    [
        ("site file", '[modules.a]\nimage = "a"\n[Modules.b]\nimage = "b"', "invalid-site-file", "'Modules'"),
        ("site file", '[modules.a]\nimage = "a"\nkeep = 5\nKeep = 1', "invalid-site-file", "'Keep'"),
        ("public keys", KINDS["public keys"].sample(2)[:-30], "invalid-key", "cut off"),
        ("service profile", 'port = 1\ncommand = "a \'b"', "invalid-profile", "line 2"),
        ("settings", f'offline{NO_BREAK_SPACE}= "maybe"', "invalid-setting", "line 1"),
        ("env file", "A=1\nB=é".encode("cp1252"), "not-utf-8", "line 2"),
        ("env file", "A=1".encode("utf-16-le"), "not-text", "NUL"),
    ],
)
def test_what_cannot_be_read_whole_is_refused(title, text, code, fact):
    with fails(code, fact):
        read(title, text)


def test_a_profile_keeps_what_the_first_release_made_of_its_values(tmp_path):
    text = f"""
        command = ["sleep", 1.5, " a{NO_BREAK_SPACE}b ", true, ""]
        MOUNTS = "data:/data"
        gpus = false
        port = 0
        timeout = 0
        host = ""
        ready = "test -e a\\\\ "
        env = {{ DAY = 2024-01-31, ON = true }}
    """
    assert read("service profile", text) == Profile(
        command=["sleep", "1.5", " a b ", "True", ""],
        binds=[f"{tmp_path}/data:/data"],
        presets=[],
        gpu=False,
        port=0,
        timeout=0,
        host="",
        ready="test -e a\\ ",
        env={"DAY": "2024-01-31", "ON": "true"},
    )


@pytest.mark.parametrize("size", [1 << 16, (1 << 16) + 1, limits.TEXT_FILE_BYTES])
def test_a_file_up_to_the_limit_is_read_whole(size):
    assert read("env file", "#" * (size - 4) + "\nA=1") == {"A": "1"}


_SHORT_KINDS = ("policy", "preset", "service profile", "public keys", ".dockerignore")


@pytest.mark.parametrize("title", [title for title in KINDS if title != "batch script"])
def test_a_file_past_its_size_is_refused_unread(title, tmp_path):
    """A batch script has no limit, because it may have an archive at its end. Only its start is read."""
    kind = KINDS[title]
    file = kind.save(tmp_path, kind.sample(2))
    with open(file, "r+b") as stream:
        stream.truncate((limits.SHORT_FILE_BYTES if title in _SHORT_KINDS else limits.TEXT_FILE_BYTES) + 1)
    with fails("invalid-policy" if title == "policy" else "over-limit", file, "limit"):
        kind.read(file)


_LONG_WORD = "a" * (limits.COMMAND_BYTES + 1)
_NESTED_ALIASES = "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(24))
_COSTLY = {
    "a deep key": ("settings", "\n" + "a." * limits.TOML_KEY_PARTS + "a = 1", "line 2"),
    "a deep key in quotes": ("preset", "env = { " + '"\\"" . ' * limits.TOML_KEY_PARTS + "a = 1 }", "line 1"),
    "aliases of aliases": ("conda-lock.yml", _NESTED_ALIASES + "version: *a24\npackage: [a]", "aliases"),
    "a long list": ("environment.yml as a recipe", f"dependencies: [{'a,' * limits.YAML_ENTRIES}]\n", "200000"),
    "a long command": ("service profile", f'command = "{_LONG_WORD}"', "100 kB"),
    "many instructions": ("Dockerfile", "FROM a\n" + "RUN a\n" * limits.INSTRUCTIONS, "2000"),
    "a doubling variable": ("Dockerfile", "FROM a\nENV A=xx\n" + "ENV A=$A$A\n" * 23, "line 25"),
    "a long #SBATCH line": ("batch script", f"#SBATCH -J {_LONG_WORD}", "100 kB"),
}


@pytest.mark.parametrize("case", _COSTLY)
def test_a_small_file_that_would_take_long_is_refused(case):
    title, text, fact = _COSTLY[case]
    with fails("over-limit", KINDS[title].file_name, fact):
        read(title, text)


@pytest.mark.parametrize("title", ["requirements.txt as a recipe", "requirements.txt of an environment"])
def test_too_many_includes_are_refused(title):
    for number in range(limits.INCLUDES + 1):
        Path(f"{number}.txt").write_text(f"-r {number + 1}.txt")
    with fails("over-limit", "200.txt"):
        read(title, "-r 0.txt")


@pytest.mark.parametrize("quote", ['"', "'", '"""', "'''"])
def test_a_no_break_space_in_a_settings_path_stays(quote):
    text = f"# it's ours\nstore = {quote}/my store{quote} # {quote}\njobs = 2".replace(" ", NO_BREAK_SPACE)
    assert parse_toml(text, Path("config.toml")) == {"store": f"/my{NO_BREAK_SPACE}store", "jobs": 2}


def test_a_settings_file_with_no_break_spaces_can_be_changed(tmp_path):
    file = KINDS["settings"].save(tmp_path, f"offline{NO_BREAK_SPACE}= true\n")
    assert set_setting(file, "jobs", ["2"]).read_text() == "offline = true\njobs = 2\n"


def test_a_site_files_long_command_is_refused():
    with fails("invalid-site-file", "[modules.a]", "100 kB"):
        read("site file", f'[modules.a]\nimage = "a"\ncommands = {{ a = "{_LONG_WORD}" }}')


def test_an_alias_in_yaml_still_stands_for_its_anchor():
    environment = read("environment.yml as a recipe", "name: &name numpy\ndependencies: [*name]")
    assert environment.specs == ["numpy"]
