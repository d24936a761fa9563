"""Lines from a centre's guide or a paper's README, with only their first word replaced."""

import pytest

from tests.lab.images import file, folder

SHOW = '#!/bin/sh\necho "entered with $* in $PWD"\n'


def test_apptainers_pull_and_exec(anyone, image, outside):
    anyone("pull", "x.sif", f"docker://{image}")
    anyone.write(outside / "input", "data")
    line = ["exec", "--nv", "-B", f"{outside}:/data", "--cleanenv", "--pwd", "/data", "--env", "A=1,B=2", "x.sif"]
    done = anyone(*line, "sh", "-c", 'cat input; echo " $PWD $A$B$MINE"; exit 3', env={"MINE": "leaks"}, status=3)
    assert done.stdout == "data /data 12\n"
    anyone("exec", "x.sif", status=125)
    assert anyone("shell", "-e", "--nv", "--pwd", "/bin", "x.sif", input=b"pwd").stdout == "/bin\n"


def test_exec_takes_a_bare_name_for_a_file_and_hands_other_flags_to_the_runtime(user, image):
    user("pull", "-o", "tool", image)
    user.write(user.home / "secret", "")
    work = user.folder(user.home / "work")
    (work / "tool").symlink_to(user.home / "tool")
    assert user("exec", "--containall", "tool", "ls", "-A", user.home, cwd=work).stdout == "work\n"


def test_exec_reads_an_env_file_once_and_refuses_what_apptainer_would_expand(sifman, image):
    show = [image, "sh", "-c", "echo $A"]
    assert sifman("exec", "--env-file", "/dev/stdin", *show, input=b"A=piped").stdout == "piped\n"
    sifman("exec", "--env-file", "/dev/stdin", *show, input=b"A=$HOME", status=125, code="foreign-flag")
    assert sifman("exec", "--no-eval", "--env-file", "/dev/stdin", *show, input=b"A=$HOME").stdout == "$HOME\n"


def test_dockers_run_goes_through_the_entrypoint(user, publish):
    image = publish(file("enter", SHOW + 'exec "$@"', 0o755), Entrypoint=["/enter"], Cmd=["true"])
    user.write(user.home / "train.sh", "echo $SEED > /results/seed")
    flags = '--rm -it --gpus all -v "$PWD":/work -v "$PWD/out/1":/results -w /work -e SEED=7 --shm-size 8g --ipc host'
    assert user.shell(f"sifman run {flags} {image} sh train.sh").stdout == "entered with sh train.sh in /work\n"
    assert (user.home / "out/1/seed").read_text() == "7\n"
    for text in ("first", "a repeated start"):
        assert user("run", "--entrypoint", "/bin/echo", image, text).stdout == f"{text}\n"


def test_a_chosen_gpu_stays_within_the_jobs_grant(sifman, node, image):
    node(cards=4)
    job = {"SLURM_JOB_ID": "1", "CUDA_VISIBLE_DEVICES": "2,3"}
    show = [image, "sh", "-c", "echo $CUDA_VISIBLE_DEVICES"]
    assert sifman("run", "--gpus", "device=3", *show, env=job).stdout == "3\n"
    assert sifman("run", "--gpus", "1", *show, env=job).stdout == "2\n"
    sifman("run", "--gpus", "device=1", *show, env=job, status=125, code="gpu-not-granted")
    assert " --nv " not in sifman("run", "--dry-run", "--gpus", "all", *show, env={"SLURM_JOB_ID": "1"}).stdout


def test_workdir_may_be_the_images_the_hosts_or_relative(user, publish, outside):
    image = publish(folder("app"), file("app/mark", "image"))
    user.write(outside / "mark", "host")
    user.write(user.home / "sub/mark", "relative")
    for workdir, mark in (("/app", "image"), (outside, "host"), ("sub", "relative")):
        assert user("run", "--workdir", workdir, image, "cat", "mark").stdout == mark
    assert "/no/such" in user("run", "-w", "/no/such", image, "true", status=125, code="unusable-path").stderr


def test_a_writable_tmpfs_lets_the_image_be_changed_for_one_run(user, publish):
    image = publish(folder("opt", 0o777))
    user("run", image, "touch", "/opt/new", status=1)
    assert user("run", "--writable-tmpfs", image, "sh", "-c", "echo a > /opt/new; cat /opt/new").stdout == "a\n"
    user("run", "--writable-tmpfs", image, "test", "-e", "/opt/new", status=1)


@pytest.mark.parametrize(
    "config",
    [
        {"Entrypoint": ["scripts/train.sh"]},
        {"Entrypoint": ["/bin/sh", "-c", 'sh scripts/train.sh "mine"']},
        {"Cmd": ["/bin/sh", "-c", "sh scripts/train.sh mine"]},
        {"Entrypoint": ["sh", "scripts/train.sh"]},
    ],
)
def test_the_images_own_command_runs_the_file_in_its_workdir(sifman, publish, config):
    image = publish(file("app/scripts/train.sh", "#!/bin/sh\necho of the image", 0o755), WorkingDir="/app", **config)
    sifman.write(sifman.home / "scripts/train.sh", "#!/bin/sh\necho of the user", 0o755)
    assert sifman("run", image).stdout == "of the image\n"
    assert sifman("run", image, "sh", "scripts/train.sh").stdout == "of the user\n"


def test_the_users_arguments_mean_the_users_files(sifman, publish):
    image = publish(file("app/data.txt", "image"), WorkingDir="/app", Entrypoint=["cat"], Cmd=["data.txt"])
    sifman.write(sifman.home / "data.txt", "user")
    assert [sifman("run", "--rm", image, *words).stdout for words in ([], ["data.txt"])] == ["image", "user"]


def test_apptainers_and_dockers_build(user, image):
    user.write(user.home / "x.def", f"Bootstrap: docker\nFrom: {image}\n%post\n  echo def > /mark\n")
    user("build", "x.sif", "x.def")
    assert user.call("apptainer", "exec", "x.sif", "cat", "/mark").stdout == "def\n"
    user("build", "y.sif", f"docker://{image}")
    assert user("exec", "y.sif", "echo", "pulled").stdout == "pulled\n"

    user.write(user.home / "docker/Dockerfile", f"FROM {image}\nCOPY mark /mark\n")
    user.write(user.home / "mark", "from the context")
    user("build", "-t", "mine", "-f", "docker/Dockerfile", ".")
    assert user("run", "mine", "cat", "/mark").stdout == "from the context"
    assert "unchanged" in user("build", "--file", "docker/Dockerfile", "-t", "same", ".").stderr


def test_foreign_verbs_lead_to_the_right_one(sifman):
    assert sifman("help").stdout == sifman("--help").stdout
    assert sifman("help", "service", "start").stdout == sifman("service", "start", "--help").stdout
    assert "Apptainer's meaning" in sifman("help", "exec").stdout
    for typed, meant in {"images": "ls", "ps": "service ls", "instance": "service", "install": "add"}.items():
        assert f"did you mean '{meant}'" in sifman(typed, status=2).stderr
