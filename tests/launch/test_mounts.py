"""What a real container sees of the node's files."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from sifman.launch import host
from sifman.launch.host import Host, describe_file_system, parse_mount_table
from tests.lab.images import file, folder
from tests.lab.people import need_root


def mounts(person, *arguments, **options):
    lines = person("run", "--dry-run", *arguments, **options).stderr.splitlines()
    return [re.split("  +", line)[1] for line in lines if line.startswith("mount ")]


def link(person, path, target):
    person.folder(path.parent)
    path.symlink_to(target)
    return person.own(path)


def test_the_working_directory_works_under_the_name_that_was_typed(anyone, image, outside):
    anyone.write(outside / "real/project/in", "1")
    anyone.write(outside / "real/data/in", "2")
    typed = link(anyone, outside / "view/project", outside / "real/project")
    done = anyone("run", image, "sh", "-c", 'pwd; cat in "$0"; echo 3 > out', "../data/in", cwd=typed)
    assert done.stdout == f"{typed}\n12"
    assert (outside / "real/project/out").read_text() == "3\n"


def test_a_working_directory_behind_a_link_in_home_works(anyone, image, outside):
    anyone.write(outside / "scratch/run/in", "1")
    link(anyone, outside / "hop", "scratch")
    typed = link(anyone, anyone.home / "scratch", outside / "hop") / "run"
    assert anyone("run", image, "sh", "-c", "cat in $PWD/in", cwd=typed).stdout == "11"


def test_a_home_that_is_a_link_works_under_both_names(anyone, image, outside):
    anyone.write(outside / "disk/me/in", "1")
    home = link(anyone, outside / "home/me", "../disk/me")
    script = "echo $HOME; cat ~/in $(dirname $(dirname $HOME))/disk/me/in"
    assert anyone("run", image, "sh", "-c", script, env={"HOME": home}).stdout == f"{home}\n11"


def test_paths_in_the_arguments_open(anyone, image, outside):
    for name in "abcdef":
        anyone.write(outside / name / "in", name)
    link(anyone, outside / "links/in", "../c/in")
    script = 'cat "$0" "${1#--data=}" "$2" "${3#-I}" $(echo "$4" | tr , " ")'
    arguments = [f"{outside}/a/in", f"--data={outside}/b/in", f"{outside}/links/in", f"-I{outside}/d/in"]
    assert anyone("run", image, "sh", "-c", script, *arguments, f"{outside}/e/in,{outside}/f/in").stdout == "abcdef"


def test_the_folder_of_an_output_is_writable(anyone, image, outside):
    target = anyone.folder(outside / "results") / "new/model.bin"
    anyone("run", image, "sh", "-c", 'mkdir -p "$(dirname "$0")" && echo 1 > "$0"', target)
    assert target.read_text() == "1\n"


def test_links_in_the_working_directory_open(anyone, image, outside):
    anyone.write(outside / "sets/one/in", "1")
    link(anyone, outside / "work/data", outside / "sets/one")
    link(anyone, outside / "work/dangling", outside / "nowhere/x")
    link(anyone, outside / "work/loop", "loop")
    assert anyone("run", image, "sh", "-c", "cat d*a/in", cwd=outside / "work").stdout == "1"


@pytest.mark.parametrize("name", ["TMPDIR", "SCRATCH", "SLURM_TMPDIR", "PSCRATCH"])
def test_the_jobs_folders_are_writable(user, image, outside, name):
    user("run", image, "sh", "-c", f"echo 1 > ${name}/out", env={name: user.folder(outside / "job"), "WORK": "/gone"})
    assert (outside / "job/out").read_text() == "1\n"


def test_only_what_is_needed_is_mounted(user, image, outside):
    user.write(outside / "secret/in", "1")
    user.write(outside / "data/in", "1")
    assert user("run", image, "sh", "-c", 'ls "$0"/..', outside / "data").stdout == "data\n"


@pytest.mark.parametrize("name", ["it's", "a b", "a;b", "a(1)"])
def test_the_first_half_of_an_odd_name_is_not_taken_for_an_output(user, image, outside, name):
    path = user.write(outside / name / "in", "1")
    for argument in (path, f"--data={path}", path.with_name("out")):
        assert str(outside) not in [point.rstrip("/") for point in mounts(user, image, "cat", argument)]


@pytest.mark.parametrize("name", ["a b", "a,b", "a:b", "a'b", 'a"b', "a^b$c", "é\\x", "a\nb", " a "])
def test_a_path_with_odd_characters_works(anyone, image, outside, name):
    anyone.write(outside / "cwd" / name / "in", "1")
    anyone.write(outside / "data" / name / "in", "2")
    assert anyone("run", image, "cat", "in", outside / "data" / name / "in", cwd=outside / "cwd" / name).stdout == "12"


def test_a_folder_whose_name_is_not_utf8_works(user, image, outside):
    path = user.write(outside / os.fsdecode(b"caf\xe9") / "in", "1")
    assert user("run", image, "cat", path).stdout == "1"


@pytest.mark.parametrize("name", ["a,b", "a:b"])
def test_bind_takes_odd_paths_or_names_the_runtime_that_cannot(anyone, runtime, image, outside, name):
    source = anyone.write(outside / name / "in", "1").parent
    arguments = ("run", "--bind", f"{source}:/in:ro", image, "sh", "-c", "cat /in/in; ! touch /in/new 2>/dev/null")
    if runtime.name == "singularity-3.8":
        message = anyone(*arguments, status=125, code="unusable-path").stderr
        assert "singularity 3.8.6" in message
        assert str(source) in message
    else:
        assert anyone(*arguments).stdout == "1"


def test_bind_merges_with_the_runtimes_variables(anyone, image, outside):
    for name in "abcd":
        anyone.write(outside / name / "in", name)
    env = {"APPTAINER_BIND": f"{outside}/a:/a:ro,{outside}/b:/b", "SINGULARITY_BIND": f"{outside}/a:/c,{outside}/d"}
    done = anyone("run", "-B", f"{outside}/c:/c", image, "cat", "/a/in", "/b/in", "/c/in", outside / "d/in", env=env)
    assert (done.stdout, "WARNING" in done.stderr) == ("abcd", False)


@pytest.mark.parametrize(("bind", "fact"), [("/no/such:/x", "'/no/such'"), ("/tmp:x", "absolute DST")])
def test_a_bad_bind_is_an_error_before_any_download(user, bind, fact):
    assert fact in user("run", "--bind", bind, "nvcr.io/a/b", "true", status=125, code="invalid-bind").stderr


def test_system_folders_are_never_mounted(user, image):
    arguments = ["/", "/etc/os-release", "/etc/debian_version", "/usr/share", "/lib", "/var", "/proc/self/cwd"]
    assert mounts(user, image, "ls", *arguments) == mounts(user, image, "ls")
    assert user("run", image, "cat", "/etc/os-release", cwd="/").stdout == "ID=testimage\n"


def test_no_file_of_the_image_is_hidden_but_its_neighbours_open(anyone, publish, outside):
    image = publish(file(f"{outside}/opt/both", "image"))
    for name in ("both", "mine"):
        anyone.write(outside / "opt" / name, name)
    paths = [outside / "opt/both", outside / "opt/mine"]
    assert anyone("run", image, "sh", "-c", 'cat "$1" "$2"', outside / "opt", *paths).stdout == "imagemine"


def test_a_working_directory_that_would_hide_the_images_gets_another_name(anyone, publish, outside):
    image = publish(file(f"{outside}/workspace/theirs", "image"))
    cwd = anyone.write(outside / "workspace/mine", "mine").parent
    done = anyone("run", image, "sh", "-c", f"cat mine {cwd}/theirs; echo 1 > out", cwd=cwd)
    assert done.stdout == "mineimage"
    assert re.search(rf"/\.sifman/cwd.* hide .*{re.escape(str(cwd))}", done.stderr)
    assert (cwd / "out").exists()


def test_a_bind_that_hides_something_is_done_with_a_warning(user, publish, outside):
    image = publish(file("opt/tool/bin/x"), Env=["PATH=/opt/tool/bin:/bin"])
    done = user("run", "--bind", f"{outside}:/opt", image, "ls", "/opt")
    assert done.stdout == ""
    assert re.search("hides /opt/tool/bin.* PATH", done.stderr)


def test_home_stays_out_where_the_image_keeps_its_software(user, publish, outside):
    home = outside / "me"
    image = publish(file(f"{home}/conda/bin/tool", "#!/bin/sh\necho found", 0o700), Env=[f"PATH={home}/conda/bin:/bin"])
    done = user("run", image, "tool", cwd=user.folder(home / "project"), env={"HOME": home})
    assert done.stdout == "found\n"
    assert f"{home} is not mounted" in done.stderr


def test_software_in_a_closed_root_folder_runs_for_an_ordinary_user(anyone, publish):
    image = publish(folder("root", 0o700), file("root/tool", "#!/bin/sh\necho found", 0o700, uid=4_000_000_000))
    assert anyone("run", image, "/root/tool").stdout == "found\n"


def test_an_image_that_cannot_be_read_gets_cautious_mounts(user, image, outside):
    need_root("a folder in /opt")
    user("pull", image)
    user.shell(f'mksquashfs "$(sifman stage {image})" xz.simg -comp xz -quiet -no-progress')
    user.setup = "mount -t tmpfs none /opt && mkdir /opt/mine"
    assert "/opt/mine" in mounts(user, image, "ls", "/opt/mine")
    cautious = mounts(user, "xz.simg", "ls", "/opt/mine", outside)
    assert (str(outside) in cautious, "/opt/mine" in cautious) == (True, False)


def test_a_certificate_file_is_readable_inside_or_unset(anyone, image):
    env = {"SSL_CERT_FILE": "/etc/os-release", "CURL_CA_BUNDLE": "/etc/gone.pem", "SSL_CERT_DIR": "/etc"}
    anyone("pull", image)
    done = anyone("run", image, "sh", "-c", 'cat $SSL_CERT_FILE; echo "${CURL_CA_BUNDLE-}${SSL_CERT_DIR-}"', env=env)
    with open("/etc/os-release") as on_host:
        assert done.stdout == on_host.read() + "\n"


TABLE = r"""
20 1 8:1 / / rw - nfs4 boot:/root rw
21 20 0:1 / /lus/my\040data rw shared:1 - lustre mds@o2ib:/a rw
22 20 0:2 / /gpfs rw - gpfs gpfs0 rw
23 22 0:3 / /gpfs/inner rw - beegfs beegfs_nodev rw
24 20 0:4 / /cvmfs rw - autofs /etc/auto.cvmfs rw
25 24 0:5 / /cvmfs/repo.example.org ro - fuse cvmfs2 ro
26 20 0:6 / /ceph rw - ceph mon:/ rw
27 20 0:7 / /local rw - xfs /dev/sdb rw
"""


def test_data_file_systems_are_read_off_the_mount_table():
    assert Host(parse_mount_table(TABLE)).data_file_systems() == ["/", "/ceph", "/cvmfs", "/gpfs", "/lus/my data"]


def test_a_file_system_is_described_from_the_mount_table_and_without_its_password(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "_MOUNT_TABLE", tmp_path / "mountinfo")
    assert describe_file_system(Path("/share")) == "an unknown file system"
    share = r"28 20 0:8 / /share rw,nosuid shared:2 - cifs //s/x rw,password=s3\054cret,password2=s3cret,vers=3.1"
    (tmp_path / "mountinfo").write_text(TABLE + share)
    assert describe_file_system(Path("/share/no/such/store")) == "cifs at /share (rw,nosuid,vers=3.1)"
    assert describe_file_system(Path("/lus/my data/store")) == "lustre at /lus/my data (rw)"


def test_a_network_mount_comes_along_unless_the_site_lists_others(user, image, outside):
    need_root("mounting")
    user.write(outside / "tree/in", "1")
    subprocess.run(["mksquashfs", outside / "tree", outside / "fs"], env=user.env, check=True, capture_output=True)
    point = user.folder(outside / "cvmfs")
    # In a PID namespace of its own, so that the helper ends with the command.
    user.namespaces = ["--pid", "--fork", "--mount-proc"]
    user.setup = f"squashfuse_ll -o allow_other,fsname=cvmfs2 {outside}/fs {point}"
    assert user("run", image, "sh", "-c", f"cd /; cat .{point}/in").stdout == "1"  # no argument names it
    listed = mounts(user, image, "true", env={"SIFMAN_SITE_MOUNTS": f"{outside}/tree:/no/such"})
    assert (f"{outside}/tree" in listed, str(point) in listed) == (True, False)


def test_a_dead_network_mount_hangs_no_launch(user, image, outside):
    need_root("mounting")
    dead = user.folder(outside / "dead")
    link(user, user.home / "data", dead / "sets")
    # A FUSE mount whose server never answers: the shell holds the device open and does not read it.
    options = "fd=9,rootmode=40000,user_id=0,group_id=0,allow_other"
    user.setup = f"exec 9<>/dev/fuse && mount -i -t fuse.ceph -o {options} server {dead}"
    done = user("run", image, "echo", dead / "in", env={"SCRATCH": dead / "me"})
    assert done.stdout == f"{dead}/in\n"
    assert f"{dead} does not answer" in done.stderr


@pytest.mark.parametrize("kind", ["dvs", "cifs", "afs", "fuse.daos", "fuse.glusterfs", "fuse.quobyte"])
def test_more_kinds_of_file_system_are_on_the_network(kind):
    node = Host(parse_mount_table(f"21 20 0:1 / /data rw - {kind} server rw"))
    assert (node.data_file_systems(), node.file_system_of("/data/x").is_network) == (["/data"], True)


def test_a_sites_mount_may_have_another_name_and_one_that_fails_gets_a_note(user, image, outside):
    user.write(outside / "lib/in", "1")
    entries = [f"{outside}/lib:/hostmpi:ro", "/nosuch", "/nosuch2:/x", "/usr/share", f"{outside}:relative"]
    user.write(user.home / ".config/sifman/config.toml", f"site_mounts = {json.dumps(entries)}")
    user("pull", image)
    done = user("run", image, "sh", "-c", "cat /hostmpi/in; ! touch /hostmpi/new 2>/dev/null")
    assert done.stdout == "1"
    facts = ["/nosuch (", "/nosuch2 (", "absolute DST", "system folder"]
    assert [fact in note for fact, note in zip(facts, done.stderr.splitlines())] == [True] * 4


def test_ten_thousand_file_names_cost_one_look_at_their_folder(sifman, image, tmp_path):
    counting = (
        "import atexit, os, sys; calls = []\n"
        "for name in ('stat', 'lstat', 'readlink', 'scandir', 'access'):\n"
        "    setattr(os, name, lambda *a, call=getattr(os, name), **k: calls.append(1) or call(*a, **k))\n"
        "atexit.register(lambda: print(len(calls)))\n"
        "from sifman.cli.main import main; main()"
    )
    sifman("pull", image)
    names = [str(sifman.write(tmp_path / f"data/{number}.bam", "")) for number in range(10_000)]

    def looks(*arguments):
        done = sifman.call(sifman.program[0], "-c", counting, "run", "--dry-run", image, "cat", *arguments)
        return int(done.stdout.split()[-1])

    assert looks(*names) - looks(names[0]) < 100


def test_the_debug_log_shows_the_runtime_and_the_mounts_but_no_value_or_argument(user, apptainer, image, outside):
    data = user.write(outside / "data/in", "1")
    refused = [str(path) for path in Path("/usr/bin").iterdir() if not path.is_symlink()][:100]
    options = ["--env", "MINE=s3cret-value", "--runtime-arg", "--env=THEIRS=s3cret-option"]
    command = ["sh", "-c", 'cat "$0" # s3cret-code', data, "--token=s3cret-argument", *refused]
    env = {"SIFMAN_LOG": "debug", "NGC_API_KEY": "s3cret-key", "LANG": "s3cret-locale"}
    done = user("run", *options, image, *command, env=env)
    assert done.stdout == "1"
    assert "s3cret" not in done.stderr
    for fact in (apptainer.program, f"mount {data.parent}:", f"mount {user.home}:", "MINE", "NGC_API_KEY", refused[0]):
        assert str(fact) in done.stderr
    assert done.stderr.count(": skip ") < len(refused) / 2


def test_a_link_among_many_file_names_is_still_followed(user, image, outside):
    names = [user.write(outside / f"data/{number}", "") for number in range(50)]
    names.append(link(user, outside / "data/last", user.write(outside / "far/in", "1")))
    assert user("run", image, "cat", *names).stdout == "1"


def test_a_link_into_a_mounted_folder_is_followed_out_of_it_again(user, image, outside):
    link(user, user.folder(user.home / "b") / "second", user.write(outside / "far/in", "1"))
    link(user, user.home / "b/folder", user.write(outside / "other/in", "2").parent)
    link(user, user.folder(user.home / "a") / "first", "../b/second")
    link(user, user.home / "a/through", "../b/folder/in")
    assert user("run", image, "cat", "a/first", "a/through").stdout == "12"


def test_more_folders_than_there_may_be_mounts_all_open(user, image, outside):
    names = [user.write(outside / f"samples/{number}/in", "1") for number in range(70)]
    assert user("run", image, "cat", *names).stdout == "1" * 70
