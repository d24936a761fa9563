"""`sifman service`, with real instances of the runtime."""

import errno
import json
import os
import socket
from urllib.request import ProxyHandler, build_opener

import pytest

from sifman.container.service.profiles import read_profile
from tests.lab import software
from tests.lab.driver import stand_in_driver
from tests.lab.errors import fails
from tests.lab.images import Image
from tests.lab.people import wait_for

PROFILE = """\
\ufeff# A web server\r
Image = "{image}"\r
command = "sh -c 'echo $WHO $FROM_SCRIPT > /site/index.html; exec httpd -f -vv -p {{host}}:{{port}} -h /site'"\r
binds = ["www:/site"]\r
activate = "./activate.sh"\r
ready\u00a0= "/index.html"\r
[env]\r
WHO = "$me"\r
"""


def get(address):
    with build_opener(ProxyHandler({})).open(address, timeout=10) as reply:
        return reply.read().decode()


@pytest.fixture
def user(user):
    if os.geteuid() == 0:  # Apptainer 1.1 records an instance in the account's home, and looks for it in HOME
        user.setup = f"mount --bind {user.home} {user.account.pw_dir}"
    yield user
    for service in json.loads(user("service", "ls", "--json").stdout):
        user("service", "stop", service["name"])


def test_a_server_from_a_profile_answers_and_stops_with_every_runtime(anyone, image):
    folder = anyone.folder(anyone.home / "web/www").parent
    anyone.write(folder / "activate.sh", 'export FROM_SCRIPT="sourced $#"')
    anyone.write(folder / "web.toml", PROFILE.format(image=image))
    tunnel, address = anyone("service", "start", "web", "--profile", "web/web.toml").stdout.splitlines()
    assert get(address) == "$me sourced 0\n"
    (service,) = json.loads(anyone("service", "ls", "--json").stdout)
    assert (service["state"], f"-L {service['port']}:127.0.0.1:{service['port']} " in tunnel) == ("running", True)
    inside = anyone("service", "exec", "web", "sh", "-c", 'echo "$FROM_SCRIPT $0"; cat /site/*; exit 3', "$x", status=3)
    assert inside.stdout == "sourced 0 $x\n$me sourced 0\n"
    assert "response:200" in anyone("service", "logs", "web").stdout
    refused = anyone("service", "start", "web", image, status=1, code="service-running")
    assert "try: sifman service stop web" in refused.stderr
    anyone("service", "stop", "web")
    with socket.socket() as probe:
        assert probe.connect_ex(("127.0.0.1", service["port"])) != 0
    assert json.loads(anyone("ls", "--json").stdout)[0]["holds"] == []


@pytest.mark.huge
def test_a_service_that_fails_shows_its_log_and_is_gone(user, image):
    for flags, script, cause in [
        (["--port", "0"], "echo it broke; exit 4", "status 4"),
        (["--ready", "test -e /nothing", "--timeout", "1"], "echo it broke; sleep 100", "after 1 second"),
    ]:
        failed = user("service", "start", "bad", *flags, image, "sh", "-c", script, status=1, code="service-failed")
        assert "  it broke\n" in failed.stderr
        assert cause in failed.stderr
        assert "try: sifman service logs bad" in failed.stderr
        assert "bad" not in user.call("apptainer", "instance", "list").stdout
    quiet = user("-q", "service", "start", "bad", image, "sh", "-c", "echo it broke; exit 4", status=1)
    assert "  it broke\n" in quiet.stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        refused = user("service", "start", "bad", "--port", port, image, "true", status=1, code="os-error")
        assert f"port {port}" in refused.stderr
        assert os.strerror(errno.EADDRINUSE) in refused.stderr


@pytest.mark.huge
def test_the_command_can_finish_its_work_when_it_is_stopped(user, image):
    script = "trap 'sleep 0.5; cat /etc/os-release > saved; exit' TERM; touch up; while sleep 0.1; do :; done; sleep 9"
    user("service", "start", "work", "--ready", "test -e up", image, "sh", "-c", script)
    user("service", "stop", "work")
    assert (user.home / "saved").read_text() == "ID=testimage\n"


@pytest.mark.huge
def test_a_service_without_a_command_is_a_place_to_enter(user, image, outside):
    user.env["PATH"] = f"{stand_in_driver(outside / 'driver')}:{user.env['PATH']}"
    user("service", "start", "idle", "--env", "A=1", image)
    assert user("service", "exec", "idle", input=b"echo $A $PWD").stdout == f"1 {user.home}\n"
    assert user("service", "exec", "idle", "sh", "-c", "ls $LD_LIBRARY_PATH").stdout == "libcuda.so.1\n"
    user.call("apptainer", "instance", "stop", "idle")
    wait_for(lambda: "gone" in user("service", "ls").stdout)


@pytest.mark.huge
def test_jupyter_starts_from_the_shipped_profile_and_keeps_its_token(user, registry):
    layers = [software.busybox(), software.python(), software.packages("jupyter_server")]
    image = registry.push("test/jupyter:1", Image(layers, {"Env": software.PYTHON_ENV}))
    tunnel, address = user(
        "service", "start", "lab", "--profile", "jupyter", image, env={"SLURM_SUBMIT_HOST": "login1"}
    ).stdout.splitlines()
    assert "-J sifman1@login1" in tunnel
    start, _, token = address.partition("/?")
    assert "kernels" in json.loads(get(f"{start}/api/status?{token}"))
    with pytest.raises(OSError, match="403"):
        get(f"{start}/api/status")


@pytest.mark.parametrize(
    ("text", "code", "facts"),
    [
        ("\nimgae = 'x'", "invalid-profile", ["line 2:", "'imgae'", "'image'"]),
        ("port = '80'", "invalid-profile", ["line 1:", "'port'", "a number"]),
        ("[env]\n'a b' = 1", "invalid-variable", ["'a b'"]),
    ],
)
def test_a_broken_profile_is_named(tmp_path, text, code, facts):
    (tmp_path / "x.toml").write_text(text)
    with fails(code, "x.toml", *facts):
        read_profile("x.toml", {})


def test_the_binds_of_a_profile_use_the_callers_variables(tmp_path):
    (tmp_path / "x.toml").write_text('binds = ["$DATA/a:/a", "${DATA}b", "$UNSET"]')
    assert read_profile("x.toml", {"DATA": "/data"}).binds == ["/data/a:/a", "/datab", f"{tmp_path}/$UNSET"]


@pytest.mark.huge
def test_of_several_starts_of_one_name_one_runs_and_can_be_stopped(user, image):
    user("pull", image)
    outcomes = sorted(user.at_once(*[["service", "start", "one", image, "sleep", "100"]] * 3))
    assert [(status, "sifman service stop one" in stderr) for status, stderr in outcomes] == [
        (0, False),
        (1, True),
        (1, True),
    ]
    assert [service["state"] for service in json.loads(user("service", "ls", "--json").stdout)] == ["running"]
    user("service", "stop", "one")
    assert json.loads(user.call("apptainer", "instance", "list", "--json").stdout)["instances"] == []
