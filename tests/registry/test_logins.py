"""Which login goes where."""

import base64
import json
import logging
import os
import pty
import stat
import termios

import pytest

import sifman as api
from sifman import NotFoundError
from sifman.base.text import address_without_login, without_login
from sifman.registry import auth_session
from tests.lab.errors import fails
from tests.lab.front import LOGINS, Reply
from tests.lab.guarded import PASSWORD, USER, guarded
from tests.lab.images import marked
from tests.lab.people import wait_for

KEY = LOGINS["nvcr.io"][1]
NGC = "nvcr.io/team/private:1"


def entry(user, secret):
    return {"auth": base64.b64encode(f"{user}:{secret}".encode()).decode()}


def write(path, content, mode=0o600):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    path.chmod(mode)


def logins_seen(front):
    return {(request.host, request.login) for request in front.requests if request.login}


AUTHS = {"auths": {"nvcr.io": entry(*LOGINS["nvcr.io"])}}
NGC_FILE = f';a comment\n[other]\napikey = old\n[CURRENT]\nx = {{"a": "%"}}\napikey = {KEY}\norg = a\n'
PLACES = {
    "NGC_API_KEY": ({"NGC_API_KEY": f"{KEY}\n"}, None, None),
    "NGC_CLI_API_KEY": ({"NGC_CLI_API_KEY": KEY}, None, None),
    **{
        prefix: ({f"{prefix}_USERNAME": "$oauthtoken", f"{prefix}_PASSWORD": KEY}, None, None)
        for prefix in ("APPTAINER_DOCKER", "SINGULARITY_DOCKER", "DOCKER")
    },
    "NGC CLI": ({}, ".ngc/config", NGC_FILE.encode()),
    "NGC CLI, from Windows": ({}, ".ngc/config", NGC_FILE.replace("\n", "\r\n").encode("utf-8-sig")),
    "Apptainer": ({}, ".apptainer/docker-config.json", AUTHS),
    "Apptainer, moved": ({"APPTAINER_CONFIGDIR": "home/a"}, "a/docker-config.json", AUTHS),
    "Singularity": ({}, ".singularity/docker-config.json", AUTHS),
    "Docker": ({}, ".docker/config.json", {"auths": {"https://NVCR.io/v2/": entry("$oauthtoken", KEY + "\n")}}),
    "Docker, moved": ({"DOCKER_CONFIG": "home/d"}, "d/config.json", AUTHS),
    "Docker, old": ({}, ".dockercfg", {"nvcr.io": {"username": "$oauthtoken", "password": KEY}}),
    "podman": ({"XDG_RUNTIME_DIR": "home/run"}, "run/containers/auth.json", AUTHS),
    "podman, moved": ({"REGISTRY_AUTH_FILE": "home/p.json"}, "p.json", AUTHS),
    "podman, by namespace": (
        {},
        ".config/containers/auth.json",
        {
            "auths": {
                "nvcr.io": entry("a", "b"),
                "nvcr.io/te": entry("c", "d"),
                "nvcr.io/team": AUTHS["auths"]["nvcr.io"],
            }
        },
    ),
    "enroot": (
        {"MINE": KEY},
        ".config/enroot/.credentials",
        b"# NGC\nmachine ghcr.io login a password b\nmachine nvcr.io\n  login $oauthtoken password $MINE # key\n",
    ),
}


@pytest.mark.parametrize(("env", "file", "content"), PLACES.values(), ids=PLACES)
def test_an_existing_login_just_works(front, home, monkeypatch, env, file, content):
    front.push(NGC, marked("private"))
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    if file:
        write(home / file, content)
    assert api.pull(NGC).private
    assert logins_seen(front) == {("nvcr.io", LOGINS["nvcr.io"])}
    assert not [path for path in (home / ".local").rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


@pytest.mark.parametrize("settings", [{"credsStore": "lab"}, {"credHelpers": {"index.docker.io": "lab"}}])
@pytest.mark.parametrize("user", ["me", "<token>"])
def test_a_credential_helper_is_asked(front, home, monkeypatch, settings, user):
    reply = json.dumps({"Username": user, "Secret": LOGINS["docker.io"][1]})
    script = f"#!/bin/sh\n[ \"$1 $(cat)\" = 'get https://index.docker.io/v1/' ] && echo '{reply}'"
    write(home / "bin/docker-credential-lab", script.encode(), 0o755)
    monkeypatch.setenv("PATH", f"{home}/bin:{os.environ['PATH']}")
    write(home / ".docker/config.json", {"auths": {"https://index.docker.io/v1/": {}}, **settings})
    assert api.pull(front.push("docker.io/me/private:1", marked("helper"))).private


@pytest.mark.parametrize(
    ("file", "content", "note"),
    [
        (".docker/config.json", b"{", "config.json is not valid JSON"),
        (".docker/config.json", {"credsStore": "desktop.exe"}, "docker-credential-desktop.exe"),
        (".docker/config.json", {"credsStore": "../x"}, "names '../x'"),
        (".config/enroot/.credentials", b"machine nvcr.io login a password $(touch ran)", ".credentials is a command"),
    ],
)
def test_another_tools_broken_login_does_not_stop_a_public_pull(front, home, caplog, file, content, note):
    write(home / file, content)
    api.pull(front.push("nvcr.io/a/public:1", marked("public")))
    assert note in caplog.text
    assert not os.path.exists("ran")


def test_a_stale_key_pulls_a_public_image_anonymously_with_a_note(front, monkeypatch, caplog):
    monkeypatch.setenv("NGC_API_KEY", "stale")
    assert not api.pull(front.push("nvcr.io/a/public:1", marked("public"))).private
    assert [fact for fact in ("refused", "$oauthtoken", "NGC_API_KEY", "no login") if fact not in caplog.text] == []


def test_a_good_key_does_not_make_a_public_image_private(front, monkeypatch):
    monkeypatch.setenv("NGC_API_KEY", KEY)
    assert not api.pull(front.push("nvcr.io/a/public:1", marked("public"))).private


def test_a_stale_login_gives_way_to_the_next(front, home, monkeypatch):
    monkeypatch.setenv("NGC_API_KEY", "stale")
    write(home / ".docker/config.json", AUTHS)
    assert api.pull(front.push(NGC, marked("private"))).private


@pytest.mark.parametrize("host", ["nvcr.io", "docker.io", "ghcr.io", "quay.io"])
def test_a_refusal_names_each_login_and_its_origin_but_no_secret(front, home, host):
    name = front.push(f"{host}/team/private:1", marked("private"))
    with fails("not-found-or-private", f"{host}/team/private", "anonymous", kind=NotFoundError):
        api.pull(name)
    write(home / ".docker/config.json", {"auths": {host: entry("who", "s3cret")}})
    with fails("not-found-or-private", " who ", kind=NotFoundError) as raised:
        api.pull(name)
    assert str(raised.value).endswith(f"{home}/.docker/config.json")
    assert "s3cret" not in str(raised.value)
    write(home / ".docker/config.json", {"auths": {host: entry(*LOGINS[host])}})
    assert api.pull(name).private


@pytest.mark.parametrize("pair", [("$oauthtoken", KEY), ("me", "nvapi-x"), ("me", "dckr_pat_x")])
def test_a_login_goes_to_no_other_registry(front, home, monkeypatch, pair):
    for name, value in zip(("APPTAINER_DOCKER_USERNAME", "APPTAINER_DOCKER_PASSWORD", "NGC_API_KEY"), (*pair, KEY)):
        monkeypatch.setenv(name, value)
    write(
        home / ".docker/config.json", {"auths": {key: entry("a", "b") for key in ("ghcr.io.example.org", "ghcr.io:1")}}
    )
    with fails("not-found-or-private", kind=NotFoundError):
        api.pull(front.push("ghcr.io/team/private:1", marked("private")))
    assert logins_seen(front) == set()


def test_variables_without_a_host_serve_a_registry_only_when_it_insists(front, monkeypatch):
    monkeypatch.setenv("APPTAINER_DOCKER_USERNAME", "me")
    monkeypatch.setenv("APPTAINER_DOCKER_PASSWORD", LOGINS["ghcr.io"][1])
    api.pull(front.push("ghcr.io/team/public:1", marked("public")))
    assert logins_seen(front) == set()
    assert api.pull(front.push("ghcr.io/team/private:1", marked("private"))).private


def test_a_host_that_a_blob_redirects_to_gets_no_login_even_if_it_asks(front, monkeypatch):
    monkeypatch.setenv("NGC_API_KEY", KEY)
    challenge = {"WWW-Authenticate": 'Bearer realm="https://layers.nvcr.io/token"'}
    front.tamper = lambda request, reply: Reply(401, headers=challenge) if request.host == "layers.nvcr.io" else None
    with fails("registry-failed", "layers.nvcr.io", "HTTP 401"):
        api.pull(front.push(NGC, marked("private")))
    assert "layers.nvcr.io" not in {request.host for request in front.requests if "Authorization" in request.headers}


def test_the_debug_log_tells_each_request_and_login_but_no_secret(front, monkeypatch, caplog):
    def sign_the_path(request, reply):
        if reply.status == 307:
            reply.headers["Location"] = f"https://layers.nvcr.io/signed-path{request.path}?signature=signed-query"
        elif request.host == "layers.nvcr.io":
            return Reply(200, image.blobs[request.path.rpartition("/")[2]])
        return None

    image, proxy = marked("logged"), front.url.removeprefix("http://")
    front.tamper = sign_the_path
    monkeypatch.setenv("https_proxy", f"http://proxy-user:proxy-password@{proxy}")
    monkeypatch.setenv("NGC_API_KEY", KEY)
    with caplog.at_level(logging.DEBUG, logger="sifman"):
        api.pull(front.push(NGC, image))

    logged = [message for message in caplog.messages if message.startswith(("GET ", "HEAD "))]
    assert len(logged) == len(front.requests)
    assert all(proxy in message for message in logged)
    facts = [
        "HEAD https://nvcr.io/v2/team/private/manifests/1: HTTP 401",
        "GET https://nvcr.io/proxy_auth: HTTP 200",
        f"GET https://nvcr.io/v2/team/private/blobs/{image.layers[0].digest}: HTTP 307",
        "GET https://layers.nvcr.io/...: HTTP 200",
        "NGC_API_KEY",
    ]
    assert [fact for fact in facts if fact not in caplog.text] == []
    assert front.tokens
    secrets = [KEY, entry(*LOGINS["nvcr.io"])["auth"], *front.tokens, "signed-path", "signed-query", "scope="]
    secrets += ["proxy-user", "proxy-password", entry("proxy-user", "proxy-password")["auth"]]
    assert [secret for secret in secrets if secret in caplog.text] == []


def test_a_token_service_without_tls_is_refused(front, monkeypatch):
    monkeypatch.setenv("NGC_API_KEY", KEY)
    front.tamper = lambda request, reply: Reply(401, headers={"WWW-Authenticate": 'Bearer realm="http://nvcr.io/t"'})
    with fails("insecure-redirect", "nvcr.io"):
        api.pull(NGC)
    assert logins_seen(front) == set()


def test_a_registry_without_tls_gets_no_login(registry, tmp_path, home, monkeypatch):
    registry.push("test/guarded:1", marked("guarded"))
    monkeypatch.setattr(auth_session, "is_confidential", lambda url: url.startswith("https:"))  # as if not on loopback
    with guarded(tmp_path, registry.storage, tls=False, auth="htpasswd") as host:
        write(home / ".docker/config.json", {"auths": {host: entry(USER, PASSWORD)}})
        with fails("not-found-or-private", host, "without TLS", kind=NotFoundError):
            api.pull(f"{host}/test/guarded:1")


@pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])
@pytest.mark.parametrize("auth", ["htpasswd", "token"])
def test_login_pull_and_logout_with_a_real_registry(sifman, registry, tmp_path, tls, auth):
    registry.push("test/guarded:1", marked("guarded"))
    with guarded(tmp_path, registry.storage, tls=tls, auth=auth) as host:
        name, login = f"{host}/test/guarded:1", ("login", host, "-u", USER, "--password-stdin")
        if tls:
            untrusted = sifman("pull", name, status=1, code="untrusted-certificate")
            assert "try: sifman config set ca_file" in untrusted.stderr
            sifman("config", "set", "ca_file", tmp_path / "ca.pem")
        assert f"sifman login {host}" in sifman("pull", name, status=1, code="not-found-or-private").stderr
        refusal = sifman(*login, input=b"wrong", status=1, code="login-refused")
        assert {host, USER} <= set(refusal.stderr.split())
        assert not (sifman.home / ".config/sifman/auth.json").exists()
        sifman(*login, input=f"{PASSWORD}\r\n".encode(), umask=0)
        assert stat.S_IMODE((sifman.home / ".config/sifman/auth.json").stat().st_mode) == 0o600
        sifman("pull", name)
        assert sifman("tags", name).stdout == "1  stored\n"
        sifman("logout", host)
        sifman("tags", name, status=1, code="not-found-or-private")


def test_login_to_ngc_asks_only_for_the_key_and_does_not_echo_it(sifman, front):
    ours, theirs = pty.openpty()
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    with sifman.start(*sifman.program, "login", "nvcr.io", **streams, start_new_session=True) as process:
        screen = bytearray()
        wait_for(lambda: screen.extend(os.read(ours, 999)) or b"NGC API key:" in screen)
        wait_for(lambda: not termios.tcgetattr(theirs)[3] & termios.ECHO)  # what is typed before that is dropped
        os.write(ours, f"{KEY} \n".encode())
        wait_for(lambda: screen.extend(os.read(ours, 999)) or b"logged in" in screen)
    assert (process.returncode, KEY.encode() in screen) == (0, False)
    sifman("pull", front.push(NGC, marked("private")))


def test_logout_says_which_login_remains(sifman):
    notes = sifman("logout", "nvcr.io", env={"NGC_API_KEY": "k"}).stderr
    assert {"still", "$oauthtoken", "NGC_API_KEY"} <= set(notes.split())


@pytest.mark.parametrize("login", ["token", "me:secret", "me:sec@ret", "me@site.org:secret"])
def test_no_part_of_a_login_in_an_address_is_shown(login):
    address = f"https://{login}@host.org/repo@v1"
    assert without_login(f"cannot fetch {address} now") == "cannot fetch https://host.org/repo@v1 now"
    assert address_without_login(address) == "https://host.org/repo@v1"
    assert address_without_login(f"{login}@host.org:5000") == "host.org:5000"
