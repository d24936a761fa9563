"""Reading policy.toml: what a rule covers, that every fault refuses, and that its settings outrank all others."""

import json
import os
from pathlib import Path

import pytest

from sifman.base.reference import WebAddress, parse_reference
from sifman.base.settings import load_policy, load_settings
from sifman.base.settings_file import show_settings
from sifman.cli.session import open_session
from tests.lab.errors import fails
from tests.lab.sites import site  # noqa: F401

# ruff: noqa: F811

KEY = """\
-----BEGIN PUBLIC KEY-----
MFkwEwYHKoZIzj0CAQYIKoZIzj0DAQcDQgAEaxfR8uEsQkf4vOblY6RA8ncDfYEt
6zOg9KE5RdiYwpZP40Li/hp/m47n60p8D54WK84zV2sxXs7LtkBoN79R9Q==
-----END PUBLIC KEY-----
"""


def place(text):
    if text.startswith("/"):
        return Path(text)
    return WebAddress(text) if text.startswith("http") else parse_reference(text)


@pytest.mark.parametrize(
    ("rule", "inside", "outside"),
    [
        ("nvcr.io", "nvcr.io/nvidia/pytorch:1", "nvcr.io.example.org/nvidia/pytorch:1"),
        ("docker.io/library", "ubuntu", "docker.io/library2/ubuntu"),
        (" https://Index.Docker.io/Library/ ", "registry-1.docker.io/library/ubuntu", "team/library"),
        ("docker://ghcr.io/team/tool", "ghcr.io:443/team/tool:1", "ghcr.io/team/toolbox:1"),
        ("localhost:5000", "localhost:5000/a", "localhost:5001/a"),
        ("example.org/sifs", "https://example.org/sifs/a.sif?x=/y", "https://example.org/sifs/%2e%2e/other/a.sif"),
        ("/sw/images/", "/sw/images/a.sif", "/sw/images/../other/a.sif"),
        ("/", "/home/me/a.sif", "ubuntu"),
    ],
)
def test_a_rule_covers_whole_segments_in_any_spelling(site, rule, inside, outside):
    site.allow(rule)
    policy = load_policy(os.environ)
    policy.require_allowed(place(inside), inside)
    with fails("policy-refused", outside, "'allow'", site.policy_file):
        policy.require_allowed(place(outside), outside)


def test_an_empty_list_allows_nothing_and_an_empty_file_everything(site):
    site.rules("")
    load_policy(os.environ).require_allowed(place("ubuntu"), "ubuntu")
    site.allow()
    with fails("policy-refused"):
        load_policy(os.environ).require_allowed(place("ubuntu"), "ubuntu")


def test_both_files_apply(site):
    site.system_policy_file.write_text('allow = ["nvcr.io", "quay.io"]\n[settings]\ntimeout = 1\n')
    site.rules('allow = ["nvcr.io", "ghcr.io"]', "[settings]", "timeout = 2", "jobs = 3")
    settings = load_settings(os.environ)
    assert (settings.timeout, settings.jobs) == (1, 3)
    settings.policy.require_allowed(place("nvcr.io/a/b"), "it")
    for name, file in (("quay.io/a/b", site.policy_file), ("ghcr.io/a/b", site.system_policy_file)):
        with fails("policy-refused", file):
            settings.policy.require_allowed(place(name), name)


def test_the_narrowest_signature_rule_of_each_file_counts(site):
    for name in ("all.pub", "team.pub", "etc/system.pub"):
        (site.folder / name).write_text(KEY)
    site.system_policy_file.write_text('[signatures]\n"nvcr.io" = "system.pub"\n')
    site.rules("[signatures]", '"nvcr.io/team" = "team.pub"', '"nvcr.io" = "all.pub"')
    policy = load_policy(os.environ)
    for name, files in {"nvcr.io/team/a": ["team.pub"], "nvcr.io/teams/a": ["all.pub"]}.items():
        assert [rule.keys[0].file.name for rule in policy.signature_rules(place(name))] == ["system.pub", *files]
    assert policy.signature_rules(place("ubuntu")) == []


def test_an_official_image_does_not_escape_a_signature_rule_that_has_its_short_name(site):
    (site.folder / "key.pub").write_text(KEY)
    site.require_signature("docker.io/ubuntu", "key.pub")
    policy = load_policy(os.environ)
    assert [len(policy.signature_rules(place(name))) for name in ("ubuntu", "ubuntu/nginx", "debian")] == [1, 1, 0]


@pytest.mark.parametrize(
    ("text", "fact"),
    [
        ('alow = ["nvcr.io"]', "the nearest is 'allow'"),
        ("allow = [nvcr.io]", "line 1"),
        ("allow = true", "should be a list"),
        ('allow = ["nvcr.io"]\nAllow = ["quay.io"]', "line 1: 'allow' and 'Allow'"),
        ("[settings]\noffline = true\nOffline = false", "line 2: 'offline' and 'Offline'"),
        ('[Settings]\nAllow = ["nvcr.io"]', "line 2: 'allow' must stand above [settings]"),
        ('allow = ["ubuntu"]', "'ubuntu'"),
        ('allow = ["nvcr.io/*"]', "'nvcr.io/*'"),
        ('allow = ["nvcr.io/nvidia/cuda:12"]', "cuda:12"),
        ('[settings]\nallow = ["nvcr.io"]', "line 2: 'allow' must stand above [settings]"),
        ("[settings]\nofline = true", "the nearest is 'offline'"),
        ('[settings]\noffline = "maybe"', "line 2"),
        ("settings = 1", "[settings]"),
        ('[signatures]\nnvcr.io = "key.pub"', "quotes"),
        ('[signatures]\n"nvcr.io" = "gone.pub"', "gone.pub"),
        ('[signatures]\n"nvcr.io" = ""', "no key file"),
        ('[signatures]\n"nvcr.io" = "config.toml"', "no whole public key"),
        ('[signatures]\n"nvcr.io" = "cosign.key"', "private key"),
        ('[signatures]\n"/sw" = "key.pub"', "folder"),
        ('[signatures]\n"nvcr.io" = "key.pub"\n"nvcr.io/" = "key.pub"', "line 3"),
    ],
)
def test_a_faulty_policy_refuses_and_names_the_fault(site, text, fact):
    (site.folder / "key.pub").write_text(KEY)
    (site.folder / "cosign.key").write_text(KEY.replace("PUBLIC", "ENCRYPTED SIGSTORE PRIVATE"))
    site.rules(text)
    with fails("invalid-policy", site.policy_file, fact):
        load_settings(os.environ)


@pytest.mark.parametrize("make", [Path.mkdir, os.mkfifo, lambda path: path.symlink_to("gone")])
def test_a_policy_that_is_no_file_refuses(site, make):
    make(site.policy_file)
    with fails("invalid-policy", site.policy_file):
        load_settings(os.environ)


def test_files_saved_on_windows_mean_the_same(site):
    (site.folder / "plain.pub").write_text(KEY)
    (site.folder / "windows.pub").write_text(KEY.replace("\n", " \r\n"), encoding="utf-16")
    site.policy_file.write_text('[signatures]\r\n"nvcr.io" = ["plain.pub", "windows.pub"]\r\n', encoding="utf-8-sig")
    plain, windows = load_policy(os.environ).signature_rules(place("nvcr.io/a/b"))[0].keys
    assert plain.fingerprint == windows.fingerprint


def test_a_fixed_setting_outranks_flags_variables_and_the_users_file(site, home, monkeypatch, caplog):
    site.rules("[settings]", "offline = true", "jobs = 2", "insecure_registries = []", 'stage_dir = ""')
    (home / ".config/sifman").mkdir(parents=True)
    (home / ".config/sifman/config.toml").write_text('insecure_registries = ["example.org"]\nstage_dir = "/tmp"\n')
    monkeypatch.setenv("SIFMAN_OFFLINE", "0")
    settings = open_session(jobs=8, compression="small").settings
    assert (settings.offline, settings.jobs, settings.compression) == (True, 2, "small")
    assert (settings.insecure_registries, settings.stage_dir) == ((), None)
    assert str(site.policy_file) in caplog.text
    assert show_settings(os.environ, "offline")[0].origin == str(site.policy_file)


def test_config_shows_the_policy_as_the_origin_and_warns_of_a_change_in_vain(site, sifman):
    site.rules("[settings]", "offline = true")
    assert str(site.policy_file) in sifman("config", "set", "offline", "false").stderr
    shown = {setting["key"]: setting for setting in json.loads(sifman("config", "--json").stdout)}
    assert (shown["offline"]["value"], shown["offline"]["origin"]) == (True, str(site.policy_file))
