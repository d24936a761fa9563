"""What a Dockerfile means. Nothing is built here."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sifman.builder.stages import StageReader

from sifman import SifmanError
from sifman.base.oci import ImageConfig
from sifman.builder.context import BuildContext
from sifman.builder.dockerfile import parse_instructions
from tests.lab.errors import fails

BASE = ImageConfig().changed(env={"PATH": "/bin", "OLD": "old"}, Cmd=["bash"])


def read(text, folder, **given):
    reader = StageReader(
        context=BuildContext.of(folder / "Dockerfile", folder),
        given_arguments=given,
        used_arguments=set(),
        open_base=lambda image: (None, BASE),
    )
    return reader.read(parse_instructions(text, "Dockerfile"))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("ENV A one  two", {"A": "one  two"}),
        ('ENV A="x y" B=x\\ y C=\'$OLD\' D="$OLD\\$OLD\\n"', {"A": "x y", "B": "x y", "C": "$OLD", "D": "old$OLD\\n"}),
        ("ENV OLD=new A=$OLD", {"OLD": "new", "A": "old"}),
        ("env A=${NONE:-${OLD}}/${OLD:+yes}${NONE:+no} B=", {"A": "old/yes", "B": ""}),
        ("ENV A=1 \\\n  # a comment\n\n  B=2", {"A": "1", "B": "2"}),
        ("ARG V=1\nARG OLD=arg\nENV A=$V$OLD", {"A": "1old"}),
        ("ARG GIVEN=1\nENV A=$GIVEN", {"A": "given"}),
        ("ENV A=$GIVEN$GLOBAL\nARG GLOBAL\nENV B=$GLOBAL", {"A": "", "B": "global"}),
        ("ENV A=a=b B=5$ C=#x", {"A": "a=b", "B": "5$", "C": "#x"}),
    ],
)
def test_variables_have_dockers_meaning(tmp_path, line, expected):
    (stage,) = read(f"ARG GLOBAL=global\nFROM x\n{line}", tmp_path, GIVEN="given")
    assert stage.config.env == {**BASE.env, **expected}


@pytest.mark.parametrize(
    ("lines", "entrypoint", "cmd"),
    [
        ('ENTRYPOINT ["a b"]', ("a b",), ()),
        ('CMD ["c"]\nENTRYPOINT ["a"]', ("a",), ("c",)),
        ("CMD ['not', 'json']", (), ("/bin/sh", "-c", "['not', 'json']")),
        ('SHELL ["bash", "-lc"]\nCMD echo $A', (), ("bash", "-lc", "echo $A")),
    ],
)
def test_entrypoint_and_cmd(tmp_path, lines, entrypoint, cmd):
    config = read(f"FROM x\n{lines}", tmp_path)[0].config
    assert (config.entrypoint, config.cmd) == (entrypoint, cmd)


@pytest.mark.parametrize(
    ("lines", "code", "facts"),
    [
        ("RUN --mount=type=cache,target=/c true", "unsupported-recipe", ["RUN --mount"]),
        ("RUN <<END\ntrue\nEND", "unsupported-recipe", ["here-document"]),
        ("ONBUILD RUN true", "unsupported-recipe", ["ONBUILD"]),
        ("HEALTHCHECK CMD true", "unsupported-recipe", ["HEALTHCHECK"]),
        ("ADD https://example.org/x /", "unsupported-recipe", ["ADD", "https://example.org/x"]),
        ("ADD x.tar.gz /", "unsupported-recipe", ["ADD", "x.tar.gz"]),
        ("COPY nothing /", "invalid-recipe", ["nothing", ".dockerignore"]),
        ("COPY a b /target", "invalid-recipe", ["end in /"]),
        ("COPY --from=3 a /", "invalid-recipe", ["stage 3"]),
        ("ENV A=${OLD/o/x}", "unsupported-recipe", ["${OLD/o/x}"]),
        ('ENV A="open', "invalid-recipe", ['"open', "not closed"]),
        ("ENV A=1 B", "invalid-recipe", ["ENV", "KEY=VALUE"]),
        ("apt-get install x", "invalid-recipe", ["'APT-GET'"]),
        ("FROM --platform=linux/s390x x", "unsupported-recipe", ["linux/s390x"]),
        ("RUN true", "unsupported-recipe", ["user app"]),
    ],
)
def test_what_cannot_have_dockers_meaning_is_refused_with_its_line(tmp_path, lines, code, facts):
    for name in "ab":
        (tmp_path / name).touch()
    with fails(code, *facts) as raised:
        read(f"FROM x\n\nUSER app\n{lines}", tmp_path)
    assert str(raised.value).startswith("Dockerfile, line 4: ")


def test_dockerignore(tmp_path):
    for name in ("keep.py", "a.log", "src/b.log", "src/deep/c.pyc", "data/big", "data/README"):
        (tmp_path / "context" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "context" / name).touch()
    (tmp_path / "context/.dockerignore").write_text("*.log\r\n**/*.pyc\r\n/data\r\n!data/README\r\n.*\r\n")
    context = BuildContext.of(tmp_path / "Dockerfile", tmp_path / "context")
    assert [name for name, path in context.walk("") if path.is_file()] == ["data/README", "keep.py", "src/b.log"]


PIECES = [
    *("FROM", "ENV", "ARG", "RUN", "COPY", "CMD", "LABEL", "WORKDIR", "SHELL", "EXPOSE", "VOLUME"),
    *("x", "A", "AS", "--from=0"),
    *("=", '"', "'", "\\", "$", "{", "}", ":", "-", "[", "]", "?", "*"),
]


@given(st.lists(st.sampled_from([*PIECES, " ", " ", "\n", "\nENV ", "\nCOPY ", "\nFROM "])).map("".join))
def test_any_text_is_read_or_refused(tmp_path, text):
    try:
        assert read(f"FROM x\n{text}", tmp_path)
    except SifmanError as error:
        assert "line" in str(error)
