"""`sifman shim`, called as the workflow engines call the runtime, and by real ones."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.images.test_web_sif import ADDRESS, Depot
from tests.lab.engines import ENGINE_RUNS
from tests.lab.front import LOGINS
from tests.lab.images import Artifact, Image, file
from tests.lab.software import busybox
from tests.lab.tools import need

BASH = """#!/bin/sh\nexec sh "$@"\n"""
RECORDER = f"#!{sys.executable}\nimport json, os, sys\nprint(json.dumps([sys.argv, dict(os.environ)]))\nsys.exit(7)\n"


def with_shim(person, folder="shim", **options):
    person("shim", folder, **options)
    person.env["PATH"] = f"{person.home / folder}:{person.env['PATH']}"
    return person


def stored(person, **options):
    return {image["name"]: image for image in json.loads(person("ls", "--json", **options).stdout)}


def test_nextflows_lines_work_with_nothing_but_path(anyone, front, outside, image):
    name = front.push("quay.io/private/tool:1.2--0", Image([busybox()]))
    user, password = LOGINS["quay.io"]
    anyone("login", "quay.io", "-u", user, "--password-stdin", input=password.encode())
    settings = {"SIFMAN_STORE": os.path.relpath(outside / "store", anyone.home)}
    with_shim(anyone, "it's a $shim", env=settings)
    cache = anyone.folder(anyone.home / "cache")

    pull = f"singularity pull --name tool.img.pulling.1 docker://{name} > /dev/null"
    anyone.shell(f'env - PATH="$PATH" bash -c "{pull}" && mv tool.img.pulling.1 tool.img', cwd=cache)
    assert str((cache / "tool.img").readlink()) == stored(anyone, env=settings)[name]["path"]
    front.reset()
    for source in (f"docker://{image}", cache / "tool.img", f"docker://{name}"):
        launch = f'env - PATH="$PATH" SINGULARITYENV_TMP=/t singularity exec --no-home --pid -B {outside} {source}'
        assert anyone.shell(f"{launch} /bin/sh -c 'ls {outside}; echo $TMP'").stdout == "store\n/t\n"
    assert front.requests == []


def test_a_link_holds_its_image_under_any_name_in_its_folder(sifman, image):
    with_shim(sifman).shell(f"mkdir cache && apptainer pull cache/a.sif docker://{image} && mv cache/a.sif cache/b")
    sifman("gc", "--unused-for", "0", "--force")
    assert (sifman.home / "cache/b").exists()
    assert "cache" in sifman("rm", image, status=1).stderr
    (sifman.home / "cache/b").unlink()
    sifman("gc", "--unused-for", "0", "--force")
    assert stored(sifman) == {}


def test_pull_in_all_its_forms(sifman, image, registry):
    with_shim(sifman).folder(sifman.home / "d")
    path, address = Path(sifman("pull", image).stdout.strip()), f"docker://{image}"
    default_name = f"busybox_{image.rpartition(':')[2]}.sif"
    for words, link in (
        ([address], default_name),
        (["--dir", "d", address], f"d/{default_name}"),
        (["--force", "--no-https", f"--name={sifman.home}/a:1.sif", address], "a:1.sif"),
        (["b.sif", address, "-F"], "b.sif"),
    ):
        assert sifman.call("singularity", "--silent", "pull", *words).stderr == ""
        assert (sifman.home / link).readlink() == path
    artifact = registry.push("test/shim-artifact:1", Artifact(path.read_bytes()))
    sifman.call("apptainer", "pull", "c.sif", f"oras://{artifact}")
    assert (sifman.home / "c.sif").readlink().read_bytes() == path.read_bytes()


def test_nextflow_pulls_a_sif_from_a_web_server(sifman, front, image):
    depot = Depot(front, Path(sifman("pull", image).stdout.strip()).read_bytes())
    with_shim(sifman).shell(f'env - PATH="$PATH" singularity pull --name tool.img.pulling.1 {ADDRESS}')
    assert (sifman.home / "tool.img.pulling.1").readlink().read_bytes() == depot.content


@pytest.mark.parametrize("shell", [["busybox", "sh"], ["bash", "--posix"]])
def test_the_script_works_where_sh_is_another_shell(sifman, apptainer, image, shell):
    script = [need(shell[0]), *shell[1:], with_shim(sifman).home / "shim/singularity"]
    done = sifman.call(*script, "--version")
    assert (done.stdout, done.stderr) == (apptainer("--version"), "")
    sifman.call(*script, "-q", "pull", "x.sif", f"docker://{image}")
    assert (sifman.home / "x.sif").is_symlink()


def test_a_failed_pull_loses_nothing_and_has_the_runtimes_status(sifman, image):
    mine = with_shim(sifman).write(sifman.home / "mine.sif", "mine")
    assert "exists" in sifman.call("apptainer", "pull", mine, f"docker://{image}", status=255).stderr
    sifman.call("apptainer", "pull", "--force", mine, f"docker://{image}-gone", status=255)
    assert mine.read_text() == "mine"
    (sifman.home / "dangling.sif").symlink_to("gone")
    sifman.call("apptainer", "pull", "dangling.sif", f"docker://{image}")


def test_many_tasks_download_once(sifman, front):
    image = Image([busybox()])
    name = front.push("quay.io/shim/tool:1", image)
    with_shim(sifman).shell(f"for n in 1 2 3 4; do apptainer pull $n.sif docker://{name} & done; wait")
    assert len({path.readlink() for path in sifman.home.glob("?.sif")}) == 1
    assert len(list(sifman.home.glob("?.sif"))) == 4
    assert len(front.downloads(image.layers[0].digest)) == 1


def test_all_else_reaches_the_runtime_unchanged(sifman, image, odd_words):
    with_shim(sifman, "second")
    with_shim(sifman)
    real = sifman.write(sifman.home / "real/singularity", RECORDER, 0o755)
    env = {"PATH": f"{sifman.home}/shim:{sifman.home}/second:{real.parent}", "HOME": None, "LANG": "C.UTF-8"}
    path = sifman("pull", image).stdout.strip()
    _, expected_environ = json.loads(sifman.call(real, env=env, status=7).stdout)
    for words in (
        ["--version"],
        ["exec", "--userns", "x.sif", "git", "pull", *odd_words],
        ["exec", "-B", "docker://odd", "x.sif", "skopeo", "docker://u"],
        ["pull", "library://alpine"],
        ["pull", "--sandbox", "docker://u"],
        ["build", "x.sif", "docker://u"],
        ["-q", "run", "-eH", "/h", "--pwd=/w", "IMAGE", "IMAGE", *odd_words],
    ):
        words = [f"docker://{image}" if word == "IMAGE" else word for word in words]
        argv, environ = json.loads(sifman.call(sifman.home / "shim/apptainer", *words, env=env, status=7).stdout)
        if "run" in words:
            words[5] = path
        assert argv == [str(real), *words]
        assert {name for name, _ in environ.items() ^ expected_environ.items()} <= {"_", "SHLVL"}


def test_the_runtime_is_found_without_path_and_the_shim_is_never_taken_for_it(sifman, apptainer):
    with_shim(sifman)
    assert str(apptainer.program) in sifman("runtime").stdout
    alone = {"PATH": f"{sifman.home}/shim:/usr/bin:/bin"}
    assert sifman.call("singularity", "--version", env=alone).stdout == apptainer("--version")
    sifman("run", "x.sif", "true", env=alone, status=125, code="no-runtime")

    script = sifman.home / "shim/singularity"
    script.write_text(script.read_text().replace(str(apptainer.program), "/gone/apptainer"))
    assert "found no apptainer" in sifman.call("singularity", "--version", env=alone, status=255).stderr


def test_the_setting_runtime_outranks_path(sifman, runtime):
    with_shim(sifman, env={"SIFMAN_RUNTIME": runtime.program})
    assert sifman.call("apptainer", "--version").stdout == runtime("--version")


def test_another_users_tasks_get_their_own_store_and_no_secret(people, image):
    author, colleague = people("sifman1"), people("sifman2")
    secrets = {"https_proxy": "http://me:s3cret@127.0.0.1:9", "NGC_API_KEY": "s3cret"}
    assert "NGC_API_KEY" in author("shim", "shim", env=secrets).stderr
    assert "s3cret" not in (author.home / "shim/apptainer").read_text()
    colleague.call(author.home / "shim/apptainer", "pull", "x.sif", f"docker://{image}")
    assert (colleague.home / "x.sif").readlink().is_relative_to(colleague.home)


def test_a_real_runtime_in_the_folder_is_left_alone(sifman):
    real = sifman.write(sifman.home / "bin/singularity", "#!/bin/sh\n", 0o755)
    sifman("shim", "bin", status=1, code="foreign-file")
    assert (os.listdir(real.parent), real.read_text()) == (["singularity"], "#!/bin/sh\n")
    sifman("shim", "a:b", status=1, code="unusable-path")
    assert sifman("shim", "new").stdout == sifman("shim", "new").stdout


@pytest.mark.parametrize("engine", ENGINE_RUNS)
def test_a_real_engine_runs_from_the_store(user, publish, engine):
    # For miniwdl's --fakeroot, Apptainer would otherwise need newuidmap on the host, or glibc in the image.
    with_shim(user).setup = "mount --bind /dev/null /etc/subuid"
    user.env["APPTAINER_IGNORE_FAKEROOT_COMMAND"] = "1"
    images = [publish(file("mark", f"{engine} {number}\n"), file("bin/bash", BASH, 0o755)) for number in (1, 2)]
    work = user.folder(user.home / "work")
    assert ENGINE_RUNS[engine](user, work, images) == [f"{engine} 1\n", f"{engine} 2\n"]
    assert set(stored(user)) == set(images)
    links = [path for path in work.rglob("*") if path.suffix in (".sif", ".simg")]
    assert sorted(str(link.readlink()) for link in links) == sorted(image["path"] for image in stored(user).values())
    assert not (user.home / ".apptainer/cache").exists() or not list(user.home.glob(".apptainer/cache/*/*"))
