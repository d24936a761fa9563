"""The arguments of a definition file, compared with what a real Apptainer makes of them."""

from pathlib import Path

import pytest

from sifman.builder.definition_arguments import filled_stages
from sifman.builder.definition_file import split_sections
from tests.lab.errors import fails

START = "Bootstrap: scratch\n"
NESTED = f"{START}%arguments\n RELEASE=7\n PACKAGE=solver{{{{ RELEASE }}}}\n%help\n{{{{ PACKAGE }}}}\n"


def last_help(text, used=None, **given):
    stages = filled_stages(text, Path("x.def"), given, set() if used is None else used)
    return "".join(section.body for section in split_sections(stages[-1])[1] if section.name == "help").strip()


@pytest.mark.parametrize(
    ("text", "given", "expected"),
    [
        (NESTED, {}, "solver7"),
        (NESTED, {"RELEASE": "9"}, "solver9"),
        (NESTED, {"PACKAGE": " other{{RELEASE}} "}, "other7"),
        (NESTED, {"RELEASE": ""}, "solver"),
        (START + "%help\n{{A}}\n%ARGUMENTS\nA={{B}}.{{ B }}\n%arguments\nB=1\nB=2\n", {}, "2.2"),
        (
            START + "%arguments\n# A=0\nA = \"a b\" # c\nB='x'=y\nC=\nwords\n%help\n<{{A}}>\n<{{B}}><{{\tC\n}}>\n",
            {},
            "<\"a b\" # c>\n<'x'=y><>",
        ),
        (
            START + "%arguments\nA=1\n%help\n{{A}} # {{ NO }}\n  # {{ A }}\n#!/{{A}}\n#{{A}}\n",
            {},
            "1 # {{ NO }}\n  # {{ A }}\n#!/1\n#1",
        ),
        (START + "%help\n{{ .Name }} {{a-b}} {{é}} {{}}\n", {}, "{{ .Name }} {{a-b}} {{é}} {{}}"),
        (f"{START}Stage: a\n%arguments\nA=1\n{START}Stage: b\n%arguments\nA=2\n%help\n{{{{A}}}}\n", {}, "2"),
        ("# {{ NO }}\n" + START + "%help\n  bootstrap: {{A}}\n%arguments\nA=\\1$0\n", {}, "bootstrap: \\1$0"),
    ],
)
def test_arguments_are_filled_in_as_apptainer_does(apptainer, tmp_path, text, given, expected):
    (tmp_path / "x.def").write_text(text)
    apptainer("build", *(f"--build-arg={name}={value}" for name, value in given.items()), "--sandbox", "root", "x.def")
    by_apptainer = (tmp_path / "root/.singularity.d/runscript.help").read_text().strip()
    assert last_help(text, **given) == by_apptainer == expected


def test_each_stage_has_its_own_defaults():
    text = "".join(f"{START}Stage: s{number}\n%arguments\nA={number}\n%help\n<{{{{A}}}}>\n" for number in (1, 2))
    first, second = filled_stages(text, Path("x.def"), {}, set())
    assert ("<1>" in first, "<2>" in second) == (True, True)
    assert all("<3>" in stage for stage in filled_stages(text, Path("x.def"), {"A": "3"}, set()))


@pytest.mark.parametrize(
    "text",
    [
        START + "Stage: a\n%arguments\nA=1\n" + START + "%help\n{{A}}\n",
        "  " + START + "  Stage: a\n  %arguments\nA=1\n  " + START + "%help\n{{A}}\n",
        "%arguments\nA=1\n" + START + "%help\n{{A}}\n",
    ],
)
def test_a_default_from_outside_the_stage_serves_with_a_note(caplog, text):
    assert last_help(text) == "1"
    assert "would not find A" in caplog.text


def test_known_arguments_are_filled_in_where_apptainer_leaves_their_braces():
    text = START + "%arguments\nA=1\nB={{A}}2\nC={{B}}3\n%help\n{{C}} $# {{A}} s#x#/{{A}}#\n"
    assert last_help(text) == "123 $# 1 s#x#/1#"


def test_an_argument_counts_as_used_through_another_but_not_in_a_comment():
    used = set()
    last_help(NESTED + "# {{ NOTE }}\n", used, RELEASE="9", NOTE="x", SPARE="y")
    assert used == {"RELEASE", "PACKAGE"}


@pytest.mark.parametrize(
    ("lines", "facts"),
    [
        ("%arguments\nA={{ NO }}\n", ["x.def, line 4: NO has no value"]),
        ("%arguments\nA={{B}}\nB={{A}}\n", ["line 4: B is defined by itself"]),
        ("%arguments\nA0=x\n" + "".join(f"A{n + 1}={{{{A{n}}}}}{{{{A{n}}}}}\n" for n in range(40)), ["grows to more"]),
    ],
)
def test_an_argument_that_can_have_no_value_is_named(lines, facts):
    with fails("invalid-recipe", *facts):
        last_help(f"# mine\n{START}{lines}")
