"""The slips that people make between a verb and their command."""

import json


def test_a_number_after_the_switch_gpu_is_not_pulled(sifman, image):
    assert "--gpus 2" in sifman("submit", "--gpu", "2", image, "true", status=1, code="image-missing").stderr


def test_a_script_in_the_place_of_the_image_is_named(sifman, image):
    sifman.write(sifman.home / "train.py", "")
    assert "sifman run IMAGE train.py" in sifman("run", "train.py", status=125, code="image-missing").stderr
    sifman("run", "./train.py", "--epochs", "1", status=125, code="image-missing")
    sifman("submit", "--dry-run", "job.sh", status=1, code="image-missing")
    assert json.loads(sifman("ls", "--json").stdout) == []
    sifman("alias", "set", "tool.py", image)
    sifman("run", "tool.py", "true")


def test_a_forgotten_dot_and_a_projects_path_are_named(sifman, home):
    assert "library/python" in sifman("run", "python", "x.py", status=125, env={"SIFMAN_OFFLINE": "1"}).stderr
    project = sifman.write(home / "p/sifman.toml", '[environments.default]\nbase = "ubuntu"').parent
    assert "sifman run . python" in sifman("run", "python", "x.py", cwd=project, status=125).stderr
    for path in ("./p", "p/sifman.toml"):
        assert "p/sifman.toml:default" in sifman("run", path, "true", status=125, code="image-missing").stderr


def test_an_option_after_the_image_is_refused_unless_an_entrypoint_gets_it(sifman, publish):
    image = publish(Entrypoint=["echo"])
    assert "--gpu stands after" in sifman("run", image, "--gpu", "true", status=125).stderr
    assert "--gpus stands after" in sifman("submit", image, "--gpus=1", "true", status=1).stderr
    assert sifman("run", "--entrypoint", image, "--gpu").stdout == "--gpu\n"


def test_a_job_is_warned_of_slips_that_may_be_meant(sifman, image):
    submit = ("submit", "--scheduler", "slurm", "--dry-run")
    said = sifman(*submit, "--array", "0-1", "--log", "one.log", image, "echo", "{}", "--wait").stderr
    assert [fact for fact in ("--wait goes to your command", "--each", "%a") if fact not in said] == []
    assert sifman(*submit, "--each", "0-1", "--log", "%a.log", image, "--", "echo", "{}", "--wait").stderr == ""
