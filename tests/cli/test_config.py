"""`sifman config`, and reading the settings files."""

import json
import os

import pytest

from sifman.base.settings import load_settings, user_file
from tests.lab.errors import fails


def write_settings(data):
    user_file(os.environ).parent.mkdir(parents=True)
    user_file(os.environ).write_bytes(data)


def test_variables_outrank_the_user_who_outranks_the_site(sifman):
    sifman.env["SIFMAN_SITE_CONFIG"] = site = sifman.write(sifman.home / "site.toml", "")
    for key, value in (("store", "/site"), ("stage_dir", "/site"), ("gpu", "always")):
        sifman("config", "set", "--site", key, value)
    sifman("config", "set", "store", "/user")
    sifman("config", "set", "stage_dir", "relative")
    rows = json.loads(sifman("config", "--json", env={"SIFMAN_STORE": "/variable"}).stdout)
    shown = {row["key"]: (row["value"], row["origin"]) for row in rows}
    assert shown["store"] == ("/variable", "SIFMAN_STORE")
    assert shown["stage_dir"] == (str(sifman.home / "relative"), str(user_file(os.environ)))
    assert shown["gpu"] == ("always", str(site))
    assert shown["runtime"] == (None, "default")


def test_set_and_unset_keep_the_rest_of_the_file(sifman):
    write_settings(b'# mine\ngpu = "never"  # for now\nstroe = "x"\n')
    sifman("config", "unset", "stroe")
    sifman("config", "set", "site_mounts", "/a b", '/c"d')
    assert sifman("config", "get", "site_mounts").stdout == '/a b\n/c"d\n'
    sifman("config", "unset", "site_mounts")
    assert user_file(os.environ).read_text() == '# mine\ngpu = "never"  # for now\n'


@pytest.mark.parametrize(
    ("arguments", "code", "fact"),
    [
        (["gpu", "yes"], "invalid-setting", "auto, always, never"),
        (["stagedir", "x"], "unknown-setting", "'stage_dir'"),
        (["store", "a", "b"], "invalid-setting", "one value, not 2"),
    ],
)
def test_a_bad_value_is_not_written(sifman, arguments, code, fact):
    assert fact in sifman("config", "set", *arguments, status=1, code=code).stderr
    assert not user_file(os.environ).exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_the_file_reads_the_same_however_it_is_saved(home, monkeypatch, encoding, ending):
    monkeypatch.setenv("ME", "zoë")
    text = '\n  store = "~/é/$ME" \n\ngpu="Always"\nsite_mounts = [\n "/a",\n "$UNSET/b",\n]'
    write_settings(text.replace("\n", ending).encode(encoding))
    settings = load_settings(os.environ)
    assert (settings.store, settings.gpu, [str(path) for path in settings.site_mounts]) == (
        home / "é/zoë",
        "always",
        ["/a"],
    )


@pytest.mark.parametrize(
    ("line", "code", "fact"),
    [
        ("store = /x", "invalid-toml", "Invalid value: store = /x"),
        ("store = \N{LEFT DOUBLE QUOTATION MARK}/x", "invalid-toml", "Invalid value"),
        ('store = "/x', "invalid-toml", 'store = "/x'),
        ("store = 1", "invalid-setting", "'store' should be text"),
        ('store = "$UNSET/x"', "invalid-setting", "$UNSET"),
        ("keep_env = [1]", "invalid-setting", "'keep_env' should be a list"),
        ('gpu = "never"', "invalid-toml", "Cannot overwrite"),
    ],
)
def test_a_mistake_names_the_file_and_the_line(line, code, fact):
    write_settings(f'gpu = "auto"\n\n{line}\n'.encode())
    with fails(code, "config.toml, line 3: ", fact):
        load_settings(os.environ)


@pytest.mark.parametrize(
    ("line", "facts"),
    [('stage-dir = "/x"', ["'stage-dir'", "'stage_dir'"]), ("[settings]", ["[settings]", "sections"])],
)
def test_an_unknown_key_is_one_warning_and_stops_no_module(sifman, image, home, line, facts):
    sifman("module", "add", image, "--name", "tool/1", "--dir", "m")
    sifman.env["SIFMAN_SITE_CONFIG"] = sifman.write(home / "site.toml", f'gpu = "never"\n\n{line}\n')
    for done in (sifman.call(home / "m/.sifman/tool@1/bin/tool-exec", "echo", "never"), sifman("config", "get", "gpu")):
        (warning,) = done.stderr.splitlines()
        assert done.stdout == "never\n"
        assert [fact for fact in ("site.toml, line 3: ", *facts) if fact not in warning] == []
