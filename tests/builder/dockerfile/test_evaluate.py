"""What a Dockerfile means. Nothing is built here."""

import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sifman import SifmanError
from sifman.base.oci import ImageConfig
from sifman.builder.context import BuildContext
from sifman.builder.dockerfile.evaluate import Evaluator
from sifman.builder.dockerfile.faults import Faults
from sifman.builder.dockerfile.fingerprints import dockerfile_fingerprint, in_written_order
from sifman.builder.dockerfile.modes import changed_mode
from sifman.builder.dockerfile.parse import parse_dockerfile
from sifman.builder.dockerfile.scope import Surroundings
from sifman.builder.dockerfile.steps import CacheMount, InlineFile, SecretMount
from sifman.builder.dockerfile.words import expand
from sifman.builder.keys import first_release_key
from sifman.builder.planning import AbsentBase
from tests.lab.errors import fails

BASE = ImageConfig().changed(env={"PATH": "/bin", "OLD": "old"}, Cmd=["bash"])
WITH_TRIGGERS = BASE.changed(OnBuild=["ENV A=triggered", "RUN <<END\necho $A\nEND"])


class Unchanging:
    """The versions of addresses, without asking any server."""

    def version_of_file(self, url):
        return "1"

    def commit_of(self, url, reference):
        return "a" * 40


def read(text, folder, target=None, opened=None, **given):
    """Return the stages. `opened` gets each base that is asked for, and whether it would be downloaded."""

    def open_base(image, *, downloads):
        if opened is not None:
            opened.append((image, downloads))
        return AbsentBase(image, "pull"), WITH_TRIGGERS if image == "onbuild" else BASE

    context, faults = BuildContext.of(folder / "Dockerfile", folder), Faults("Dockerfile")
    surroundings = Surroundings(context=context, remote_versions=Unchanging(), secrets=["given"])
    evaluator = Evaluator(surroundings=surroundings, arguments=given, open_base=open_base, faults=faults)
    return evaluator.evaluate(parse_dockerfile(text, "Dockerfile", faults), "Dockerfile", target)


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
        ("ARG V=12.4.1\nENV A=cu${V//./} B=${V%.*} C=${V/./-}", {"A": "cu1241", "B": "12.4", "C": "12-4.1"}),
        ("ENV A=${NONE:-${NONE:-${NONE:-deep}}} B=a$1b", {"A": "deep", "B": "ab"}),
    ],
)
def test_variables_have_dockers_meaning(tmp_path, line, expected):
    (stage,) = read(f"ARG GLOBAL=global\nFROM x\n{line}", tmp_path, GIVEN="given")
    assert stage.config.env == {**BASE.env, **expected}


def test_every_form_of_a_variable_gives_what_bash_gives():
    variables = {"FULL": "a/b.tar.gz/b*", "EMPTY": ""}
    operations = [f"{colon}{sign}x$FULL" for colon in ("", ":") for sign in "-+"]
    patterns = ["a", "*.", ".*", "?", "*", r"\*", r"*\/", "b", "none"]
    operations += [operator + pattern for operator in ("#", "##", "%", "%%") for pattern in patterns]
    operations += [
        f"{operator}{pattern}/{new}" for operator in ("/", "//") for pattern in patterns for new in ("", "_")
    ]
    forms = [f"${{FULL{operation}}}" for operation in operations]
    forms += [f"${{{name}{operation}}}" for name in ("EMPTY", "UNSET") for operation in operations[:6]]
    script = "".join(f'printf "%s\\n" "{form}"\n' for form in forms)
    expected = subprocess.check_output(["/bin/bash", "-c", script], env=variables, text=True).splitlines()
    assert {form: expand(form, variables, "\\") for form in forms} == dict(zip(forms, expected))


def test_the_escape_directive_counts_only_at_the_top(tmp_path):
    body = "FROM x\nENV A=C:\\dir B=a` b `\n  C=`$OLD"
    env = read(f"# syntax=docker/dockerfile:1\n#  ESCAPE = `\n{body}", tmp_path)[0].config.env
    assert (env["A"], env["B"], env["C"]) == ("C:\\dir", "a b", "$OLD")
    assert read("# a comment\n# escape=`\nFROM x\nENV A=a\\ b", tmp_path)[0].config.env["A"] == "a b"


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
    ("lines", "script"),
    [
        ("RUN <<END\na \\\n\n# b\nEND", "a \\\n\n# b\n"),
        ("RUN <<-'END'\n\t\t$A\n\tEND", "$A\n"),
        ("RUN cat << END \\\n > /f\ntext\nEND", "cat << END  > /f\ntext\nEND\n"),
        ("RUN cat <<END>/f \nEND ", "cat <<END>/f\nEND\n"),
        ("RUN echo $(( 1 << bits )) $((1<<4)) '<<A' \"<<B\"", "echo $(( 1 << bits )) $((1<<4)) '<<A' \"<<B\""),
        ("RUN cat <<< word", "cat <<< word"),
    ],
)
def test_a_here_document_ends_at_its_name_and_a_shift_is_none(tmp_path, lines, script):
    (stage,) = read(f"FROM x\n{lines}\nRUN last", tmp_path)
    assert [step.command[-1] for step in stage.steps] == [script, "last"]


def test_a_copied_here_document_is_expanded_unless_its_name_has_quotes(tmp_path):
    (stage,) = read("FROM x\nCOPY <<a <<'b' /d/\n'$OLD' \"${OLD}\" \\$OLD\na\n$OLD\nb", tmp_path)
    assert [step.origin for step in stage.steps] == [InlineFile("'old' \"old\" $OLD\n"), InlineFile("$OLD\n")]


def test_mounts_have_dockers_defaults(tmp_path):
    mounts = ['type=cache,"dst=a,$OLD"', "type=secret,id=given", "type=secret,id=given,env=A", "type=secret,id=absent"]
    (stage,) = read(f"FROM x\nWORKDIR /w\nRUN --mount={' --mount='.join(mounts)} true", tmp_path)
    assert stage.steps[-1].mounts == [
        CacheMount(target="/w/a,old", id="/w/a,old", is_writable=True, seed=None, source="/"),
        SecretMount(id="given", target="/run/secrets/given", variable="", mode=0o400),
        SecretMount(id="given", target="", variable="A", mode=0o400),
    ]


@pytest.mark.parametrize("change", ["+x", "u=rwX,go=rX", "a-w,u+s", "g+w-r", "0750", "o=", "a+t"])
@pytest.mark.parametrize("mode", [0o644, 0o710])
def test_a_mode_changes_as_with_chmod(tmp_path, change, mode):
    (tmp_path / "file").touch()
    (tmp_path / "file").chmod(mode)
    subprocess.run(["chmod", change, tmp_path / "file"], check=True, umask=0)
    assert changed_mode(mode, change, is_folder=False) == (tmp_path / "file").stat().st_mode & 0o7777


def test_a_bases_triggers_run_first_and_are_not_handed_on(tmp_path):
    (stage,) = read("\nFROM onbuild\nRUN own", tmp_path)
    assert [(it.command[-1], it.env["A"], it.instruction.line) for it in stage.steps] == [
        ("echo $A\n", "triggered", 2),
        ("own", "triggered", 3),
    ]
    assert not stage.config.fields["OnBuild"]


STAGES = """\
FROM a AS first
ARG INHERITED=1
FROM b AS unused
COPY missing /
FROM first AS Wanted
RUN --mount=from=later,target=/m true
COPY --from=c /x /
FROM d AS later
FROM e AS test
"""


def test_only_the_stages_that_the_target_needs_are_opened(tmp_path):
    opened = []
    stages = read(STAGES, tmp_path, target="WANTED", opened=opened)
    assert [image for image, _ in opened] == ["a", "d", "c"]
    assert [stage.name for stage in stages] == ["first", "later", "", "wanted"]
    assert stages[-1].steps[0].inherited == {"INHERITED": "1"}
    with fails("no-such-stage", "'dev'", "first, unused, wanted, later, test"):
        read(STAGES, tmp_path, target="dev")


@pytest.mark.parametrize(
    ("lines", "code", "facts"),
    [
        ("RUN --security=insecure true", "unsupported-recipe", ["--security"]),
        ("RUN --device=gpu true", "unsupported-recipe", ["RUN --device"]),
        ("RUN --mount=type=ssh,required true", "unsupported-recipe", ["SSH agent"]),
        ("RUN --mount=type=volume,target=/v true", "invalid-recipe", ["'volume'", "cache"]),
        ("RUN --mount=type=cache,taget=/c true", "invalid-recipe", ["'taget'"]),
        ("RUN --mount=type=cache true", "invalid-recipe", ["target"]),
        ("RUN --mount=source=nothing,target=/n true", "invalid-recipe", ["nothing"]),
        ("RUN --mount=type=secret,id=key,required true", "invalid-recipe", ["key is required"]),
        ("RUN --network=bridge true", "invalid-recipe", ["'bridge'"]),
        ("RUN <<END\ntrue\n END", "invalid-recipe", ["<<END"]),
        ("RUN []", "invalid-recipe", ["no command"]),
        ('RUN ["a\\u0000"]', "invalid-recipe", ["NUL"]),
        ("ONBUILD FROM x", "invalid-recipe", ["FROM cannot follow"]),
        ("ONBUILD RUM true", "invalid-recipe", ["'RUM'"]),
        ("HEALTHCHECK true", "invalid-recipe", ["NONE"]),
        ("HEALTHCHECK --interval=5 CMD true", "invalid-recipe", ["--interval=5"]),
        ("ADD --checksum=md5:0 https://example.org/x /", "invalid-recipe", ["md5:0"]),
        ("ADD --checksum=sha256:0 a /", "invalid-recipe", ["address"]),
        ("ADD --checksum=b https://example.org/x.git /", "invalid-recipe", ["a" * 40]),
        ("COPY https://example.org/x /", "invalid-recipe", ["cannot fetch"]),
        ("COPY nothing /", "invalid-recipe", ["nothing", ".dockerignore"]),
        ("COPY --chmod=rwx a /", "invalid-recipe", ["--chmod=rwx"]),
        ("COPY --exclude=[z-a] a /", "invalid-recipe", ["[z-a]"]),
        ("COPY --from=3 a /", "invalid-recipe", ["stage 3"]),
        ("COPY --from=0 a /", "invalid-recipe", ["needs itself"]),
        ("ENV A=${OLD:0:2}", "invalid-recipe", ["${OLD:0:2}"]),
        ("ENV A=${NONE:?say which}", "invalid-recipe", ["NONE", "say which"]),
        ('ENV A="open', "invalid-recipe", ['"open', "not closed"]),
        ("ENV A=1 B", "invalid-recipe", ["ENV", "KEY=VALUE"]),
        ("apt-get install x", "invalid-recipe", ["'APT-GET'"]),
        ("FROM --platform=linux/s390x x", "unsupported-recipe", ["linux/s390x"]),
    ],
)
def test_what_cannot_have_dockers_meaning_is_refused_with_its_line(tmp_path, lines, code, facts):
    (tmp_path / "a").touch()
    with fails(code, *facts) as raised:
        read(f"FROM x\n\nUSER app\n{lines}", tmp_path)
    assert str(raised.value).startswith("Dockerfile, line 4: ")


def test_all_faults_are_reported_at_once_and_no_base_is_downloaded_for_them(tmp_path):
    opened = []
    with fails("invalid-recipe") as raised:
        read("FROM x\nCOPY missing /\nRUM true\nENV A=1\nRUN --device=gpu true\nENV B='", tmp_path, opened=opened)
    assert [str(fault).partition(":")[0] for fault in raised.value.faults] == [
        f"Dockerfile, line {number}" for number in (2, 3, 5, 6)
    ]
    assert opened == [("x", False)]


VARIANTS = [
    *("RUN true", "USER a\nRUN true\nUSER root", "RUN --network=none true", "RUN --mount=type=tmpfs,target=/t true"),
    *("RUN --mount=type=cache,target=/t true", "RUN --mount=type=secret,id=given true", "RUN --mount=target=/t true"),
    *("COPY a /", "COPY --chmod=+x a /", "COPY --parents a /", "COPY --exclude=b a /", "COPY <<a /\n1\na"),
    *("COPY <<a /\n2\na", "ADD https://example.org/a /", "ADD https://example.com/a /"),
]


def test_each_option_changes_the_fingerprint_and_none_takes_a_key_of_the_first_release(tmp_path):
    (tmp_path / "a").touch()
    stages = [in_written_order(read(f"FROM x\nUSER root\n{lines}", tmp_path)) for lines in VARIANTS]
    fingerprints = dict(zip(VARIANTS, map(dockerfile_fingerprint, stages)))
    assert len(set(map(str, fingerprints.values()))) == len(VARIANTS)
    with_old_key = [lines for lines, it in fingerprints.items() if first_release_key(it, [], private=False)]
    assert with_old_key == ["RUN true", "COPY a /"]


@pytest.mark.parametrize(
    ("first", "second", "has_old_key"),
    [("RUN echo $A", "RUN true", True), ("RUN echo $A", "RUN echo $A", False), ("", "RUN ./reads-it", False)],
)
def test_the_first_releases_image_serves_unless_an_inherited_argument_may_matter(tmp_path, first, second, has_old_key):
    stages = read(f"FROM x AS first\nARG A=1\n{first}\nFROM first\n{second}", tmp_path)
    assert bool(first_release_key(dockerfile_fingerprint(stages), [], private=False)) == has_old_key


def test_dockerignore(tmp_path):
    for name in ("keep.py", "a.log", "src/b.log", "src/deep/c.pyc", "data/big", "data/README"):
        (tmp_path / "context" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "context" / name).touch()
    (tmp_path / "context/.dockerignore").write_text("*.log\r\n**/*.pyc\r\n/data\r\n!data/README\r\n.*\r\n")
    context = BuildContext.of(tmp_path / "Dockerfile", tmp_path / "context")
    assert [name for name, file in context.files("") if not file.is_folder] == ["data/README", "keep.py", "src/b.log"]


PIECES = [
    *("FROM", "ENV", "ARG", "RUN", "COPY", "ADD", "CMD", "LABEL", "WORKDIR", "SHELL", "EXPOSE", "VOLUME", "ONBUILD"),
    *("HEALTHCHECK", "x", "A", "AS", "--from=0", "--mount=", "type=secret", "target", "<<", "<<A", "\nA\n"),
    *("=", '"', "'", "\\", "$", "{", "}", ":", "-", "[", "]", "?", "*", "#", "%", "/", ","),
]


@given(st.lists(st.sampled_from([*PIECES, " ", " ", "\n", "\nENV ", "\nCOPY ", "\nRUN ", "\nFROM "])).map("".join))
def test_any_text_is_read_or_refused(tmp_path, text):
    try:
        assert read(f"FROM x\n{text}", tmp_path)
    except SifmanError as error:
        assert "line" in str(error)
