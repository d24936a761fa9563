"""`sifman doctor`."""

import json
import os

import pytest

from tests.lab.keepers import keepers_below
from tests.lab.people import need_root, wait_for
from tests.lab.tools import HANGING_HELPER


def checks(person, status=0, **options):
    report = json.loads(person("doctor", "--json", status=status, **options).stdout)
    assert set(report) == {"sifman", "python", "system", "checks"}
    assert all(check["remedy"] for check in report["checks"] if check["status"] != "ok")
    return {check["check"]: check for check in report["checks"]}


def test_doctor_starts_a_container_and_leaves_nothing(anyone):
    findings = checks(anyone)
    assert list(findings) == [
        *("settings", "runtime", "namespaces", "fuse", "container", "signals", "shared mount"),
        *("store", "driver", "scheduler", "modules"),
    ]
    assert (findings["container"]["status"], findings["signals"]["status"]) == ("ok", "ok")
    assert list(anyone.env["TMPDIR"].rglob("sh")) == []
    wait_for(lambda: not keepers_below(anyone.env["TMPDIR"]))


def test_a_runtime_that_cannot_start_containers_fails_with_its_words(user, apptainer):
    text = f'#!/bin/sh\ncase "$*" in *exec*) echo "FATAL: no luck" >&2; exit 255;; esac\nexec {apptainer.program} "$@"'
    program = user.write(user.home / "broken", text, 0o755)
    assert "FATAL: no luck" in checks(user, 1, env={"SIFMAN_RUNTIME": program})["container"]["detail"]


@pytest.mark.parametrize(("allowed", "namespaces"), [("yes", "not needed"), ("no", "user namespaces are on")])
def test_an_install_whose_fuse_helper_cannot_be_shielded_is_told_to_stage(user, apptainer, image, allowed, namespaces):
    """A runtime with a setuid starter takes no configuration but the site's, even where the site does not use it."""
    apptainer.make_setuid(user, apptainer.configured(user, allow_setuid=allowed))
    findings = checks(user)
    assert (findings["signals"]["status"], findings["namespaces"]["detail"]) == ("warn", namespaces)
    assert "--stage" in findings["signals"]["remedy"]
    assert "--stage protects" in user("submit", "--dry-run", image, "true").stderr
    assert user("submit", "--dry-run", "--stage", image, "true").stderr == ""


def test_a_helper_in_libexec_is_shielded(user, apptainer, image):
    user.setup = apptainer.packaged(user)
    findings = checks(user)
    assert ("/libexec/" in findings["fuse"]["detail"], findings["signals"]["status"]) == (True, "ok")
    assert "--stage" not in user("submit", "--dry-run", image, "true").stderr


@pytest.mark.huge
def test_a_helper_that_hangs_is_found_and_ended(user, apptainer):
    if tuple(map(int, os.uname().release.split(".")[:2])) < (6, 6):
        pytest.skip("this kernel asks no FUSE helper for a birth time")
    user.env |= {"SIFMAN_RUNTIME": apptainer.program, "PATH": f"{HANGING_HELPER}/bin:{user.env['PATH']}"}
    fuse = checks(user, 1)["fuse"]
    assert (fuse["status"], f"{HANGING_HELPER}/bin/squashfuse_ll hangs" in fuse["detail"]) == ("fail", True)
    wait_for(lambda: str(HANGING_HELPER) not in user.call("ps", "-eo", "args").stdout)


def test_each_fault_has_its_own_line(user):
    need_root("closing /dev/fuse")
    user.fuse_mode = "600"
    assert checks(user)["fuse"]["status"] == "warn"
    findings = checks(user, 1, env={"PATH": "/usr/bin:/bin", "SIFMAN_STORE": "/usr/images"})
    assert "sifman runtime install" in findings["runtime"]["remedy"]
    assert "/usr is not writable" in findings["store"]["detail"]
    assert checks(user, 1, env={"SIFMAN_GPU": "yes"})["settings"]["status"] == "fail"


def test_the_settings_are_read_once(sifman):
    site_file = sifman.write(sifman.home / "site.toml", "colour = true\n")
    done = sifman("doctor", env={"SIFMAN_SITE_CONFIG": site_file, "SIFMAN_RUNTIME": "/gone"}, status=1)
    assert done.stderr.count("'colour'") == 1


def test_a_fault_of_the_driver_is_reported_without_speaking_of_a_job(sifman, node):
    (node() / "ldconfig").write_text("#!/bin/sh\necho '0 libs found'\n")
    driver = checks(sifman, 1, env={"SIFMAN_RUNTIME": "/gone"})["driver"]
    assert (driver["status"], "ldconfig" in driver["detail"], "job" in driver["detail"]) == ("warn", True, False)
