import json

from tests.lab.people import need_root


def checks(person, status=0, **options):
    report = json.loads(person("doctor", "--json", status=status, **options).stdout)
    assert set(report) == {"sifman", "python", "system", "checks"}
    assert all(check["remedy"] for check in report["checks"] if check["status"] != "ok")
    return {check["check"]: check for check in report["checks"]}


def test_doctor_starts_a_container_and_leaves_nothing(anyone):
    found = checks(anyone)
    assert list(found) == [
        *("settings", "runtime", "namespaces", "fuse", "container", "signals"),
        *("store", "driver", "scheduler", "modules"),
    ]
    assert (found["container"]["status"], found["signals"]["status"]) == ("ok", "ok")
    assert list(anyone.env["TMPDIR"].rglob("sh")) == []


def test_a_runtime_that_cannot_start_containers_fails_with_its_words(user, apptainer):
    text = f'#!/bin/sh\ncase "$*" in *exec*) echo "FATAL: no luck" >&2; exit 255;; esac\nexec {apptainer.program} "$@"'
    program = user.write(user.home / "broken", text, 0o755)
    assert "FATAL: no luck" in checks(user, 1, env={"SIFMAN_RUNTIME": program})["container"]["detail"]


def test_an_install_whose_fuse_helper_cannot_be_shielded_is_told_to_stage(user, apptainer):
    need_root("changing the runtime's folder")
    libexec = apptainer.bin.parent / "libexec/apptainer/bin"
    copy = user.folder(user.home / "libexec")
    user.setup = (
        f"cp -a {libexec}/. {copy} && ln -s {apptainer.bin}/squashfuse_ll {copy} && mount --bind {copy} {libexec}"
    )
    signals = checks(user)["signals"]
    assert signals["status"] == "warn"
    assert "--stage" in signals["remedy"]


def test_each_fault_has_its_own_line(user):
    need_root("closing /dev/fuse")
    user.fuse_mode = "600"
    assert checks(user)["fuse"]["status"] == "warn"
    found = checks(user, 1, env={"PATH": "/usr/bin:/bin", "SIFMAN_STORE": "/usr/images"})
    assert "sifman runtime install" in found["runtime"]["remedy"]
    assert "/usr is not writable" in found["store"]["detail"]
    assert checks(user, 1, env={"SIFMAN_GPU": "yes"})["settings"]["status"] == "fail"
