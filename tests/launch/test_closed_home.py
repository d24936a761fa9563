"""A home that cannot be read, as after a Kerberos ticket has expired."""

import pytest

from tests.lab.front import LOGINS
from tests.lab.images import marked
from tests.lab.people import need_root


@pytest.fixture(params=["mode", "dead mount"])
def close_home(request, user, outside):
    """A function that closes the user's home. Its `code` is that of the error which a write there then gives."""
    need_root("closing a home")

    def close():
        options = "fd=9,rootmode=40000,user_id=0,group_id=0,allow_other"
        dead = f"exec 9<>/dev/fuse && mount -i -t fuse -o {options} server {user.home} && exec 9>&-"
        user.setup = f"mount -t tmpfs -o mode=0 none {user.home}" if request.param == "mode" else dead

    close.code = "permission-denied" if request.param == "mode" else "os-error"
    return close


def test_a_store_elsewhere_pulls_and_runs(user, close_home, image, outside, front):
    user.env["SIFMAN_STORE"] = outside / "store"
    close_home()
    assert user("run", image, "echo", "ran", cwd=outside).stdout == "ran\n"
    assert image in user("ls", cwd=outside).stdout
    private = front.push("nvcr.io/closed/private:1", marked("private"))
    login = {"NGC_API_KEY": LOGINS["nvcr.io"][1]}
    done = user("pull", private, env=login, cwd=outside, status=1, code=close_home.code)
    assert f"write to the store {user.home}" in done.stderr
    assert len(list(outside.glob("store/images/*"))) == 1


def test_a_module_and_a_file_run_without_any_setting(user, close_home, image, outside):
    elsewhere = {"SIFMAN_STORE": outside / "store"}
    user("module", "add", image, "--name", "tool/1", "--dir", outside / "m", env=elsewhere)
    user("pull", "-o", outside / "x.sif", image, env=elsewhere)
    close_home()
    assert user.call(outside / "m/.sifman/tool@1/bin/tool-exec", "echo", "ran", cwd=outside).stdout == "ran\n"
    assert user("run", "x.sif", "echo", "ran", cwd=outside).stdout == "ran\n"
    assert "try: kinit" in user("ls", cwd=outside, status=1).stderr
