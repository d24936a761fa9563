"""What a real container sees of the environment and the arguments."""

import os
import subprocess
import zipfile
from pathlib import Path

import pytest

from sifman.launch.envfile import read_env_file
from tests.lab import software
from tests.lab.driver import stand_in_driver
from tests.lab.errors import fails
from tests.lab.images import Image, file, layer
from tests.lab.runtimes import parse_environ
from tests.lab.tools import WHEELS

TEXTS = [
    "",
    "a b",
    "--help",
    "$HOME",
    "$(echo x)",
    "`id`",
    'x="y=z"',
    "-Wl,-rpath,/a",
    "it's",
    "a\\\\b\\",
    "1\n2\r\n",
    "é",
    "--",
]
TEXTS += [os.fsdecode(b"caf\xe9"), "=", "%s*"]


def inside(person, *arguments, **options):
    return parse_environ(person("run", *arguments, "cat", "/proc/self/environ", **options).stdout)


@pytest.mark.parametrize("texts", [TEXTS, TEXTS[:13]], ids=["any bytes", "utf-8"])
def test_arguments_arrive_unchanged_through_the_entrypoint_too(anyone, publish, texts):
    image = publish(Entrypoint=["printf", "[%s]", "$e"], Cmd=["default"])
    expected = "".join(f"[{text}]" for text in texts)
    assert anyone("run", image, "--", "printf", "[%s]", *texts).stdout == expected
    assert anyone("run", "--entrypoint", image, *texts).stdout == "[$e]" + expected
    assert anyone("run", image).stdout == "[$e][default]"


def test_values_arrive_literally(anyone, publish):
    values = {f"V{number}": text for number, text in enumerate(TEXTS)}
    flags = [f"--env={name}={value}" for name, value in values.items()]
    variables = inside(
        anyone,
        *flags,
        "--env",
        "OWN",
        "--env=LD_LIBRARY_PATH=$ORIGIN",
        publish(Env=["V0=image", "OWN=image"]),
        env={"OWN": "$x"},
    )
    assert {name: variables.get(name) for name in values} == values
    assert (variables["OWN"], variables["LD_LIBRARY_PATH"]) == ("$x", "$ORIGIN:/.singularity.d/libs")


def test_the_hosts_software_and_passwords_stay_out(anyone, publish):
    names = ["PYTHONPATH", "PYTHONSTARTUP", "CONDA_PREFIX", "R_LIBS_USER", "LD_PRELOAD", "NGC_API_KEY", "JAVA_HOME"]
    names += ["APPTAINER_DOCKER_PASSWORD", "DOCKER_PASSWORD", "LOADEDMODULES", "which_declare", "BASH_ENV"]
    env = (
        dict.fromkeys(names, "libc.so.6")
        | {"PYTHONPATH": "/host/libc.so.6"}
        | {f"BASH_FUNC_{name}%%": "() { libc.so.6; }" for name in ("module", "which")}
    )
    image = publish(Env=["PYTHONPATH=/image", "JAVA_HOME=/jdk"])
    variables = inside(anyone, image, env={**env, "MY_SEED": "1", "PYTHONUNBUFFERED": "1"})
    assert [name for name, value in variables.items() if "libc.so.6" in value] == []
    assert [variables[name] for name in ("PYTHONPATH", "JAVA_HOME", "MY_SEED", "PYTHONUNBUFFERED")] == [
        "/image",
        "/jdk",
        "1",
        "1",
    ]


@pytest.mark.parametrize("flags", [[], ["--clean-env"]], ids=["", "clean"])
@pytest.mark.parametrize("devices", ["2,3", "", None, "GPU-aaaa0000,MIG-b05c0034"])
def test_the_jobs_variables_hold_against_the_image(anyone, publish, devices, flags):
    job = {
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NAME": "a $b",
        "PMI_RANK": "1",
        "PMIX_RANK": "1",
        "RANK": "1",
        "FI_PROVIDER": "cxi",
        "UCX_TLS": "rc,sm",
        "NCCL_SOCKET_IFNAME": "hsn",
        "MPICH_GPU_SUPPORT_ENABLED": "1",
        "SLINGSHOT_VNIS": "12",
        "https_proxy": "http://p:1",
    }
    image = publish(Env=["CUDA_VISIBLE_DEVICES=0", "RANK=0", "FI_PROVIDER=tcp"])
    variables = inside(anyone, *flags, image, env={**job, "CUDA_VISIBLE_DEVICES": devices, "OTHER": "1"})
    assert {name: variables.get(name) for name in job} == job
    assert variables.get("CUDA_VISIBLE_DEVICES") == devices
    assert ("OTHER" in variables) == (not flags)


def test_a_job_may_narrow_its_gpus_but_not_widen_them(user, image):
    job = {"SLURM_JOB_ID": "7", "CUDA_VISIBLE_DEVICES": "2,3", "APPTAINERENV_CUDA_VISIBLE_DEVICES": "0,1,2,3"}
    assert inside(user, image, env=job)["CUDA_VISIBLE_DEVICES"] == "2,3"
    assert inside(user, "--env", "CUDA_VISIBLE_DEVICES=3", image, env=job)["CUDA_VISIBLE_DEVICES"] == "3"
    message = user(
        "run", "--env", "CUDA_VISIBLE_DEVICES=0,2", image, env=job, status=125, code="gpu-not-granted"
    ).stderr
    assert "0,2" in message
    assert "2,3" in message


def test_users_and_sites_extend_both_lists(user, image):
    user.env["SIFMAN_SITE_CONFIG"] = user.write(
        user.home / "site.toml", 'drop_env = ["SITE_*"]\nkeep_env = ["LICENCE"]'
    )
    user("config", "set", "keep_env", "R_LIBS")
    user("config", "set", "drop_env", "MINE")
    env = dict.fromkeys(["SITE_A", "MINE", "LICENCE", "R_LIBS", "OTHER"], "1")
    assert set(env) & set(inside(user, image, env=env)) == {"LICENCE", "R_LIBS", "OTHER"}
    assert set(env) & set(inside(user, "--clean-env", image, env=env)) == {"LICENCE", "R_LIBS"}


def test_env_outranks_an_env_file(user, image):
    user.write(user.home / "vars", "A=file\nB=$(file)\n")
    variables = inside(user, "--env", "A=flag", "--env-file", "vars", image)
    assert (variables["A"], variables["B"]) == ("flag", "$(file)")


ENV_FILE = '# note\n\nexport A = 1 \nB="two words" # why\nC=\'$x\'\nD=a#b\nE=\nF=x="y=z"\nOWN\nUNSET\nG=é # more\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_an_env_file_reads_the_same_however_it_is_saved(tmp_path, encoding, ending):
    (tmp_path / "vars").write_bytes(ENV_FILE.replace("\n", ending).encode(encoding))
    expected = {"A": "1", "B": "two words", "C": "$x", "D": "a#b", "E": "", "F": 'x="y=z"', "OWN": "mine", "G": "é"}
    assert read_env_file(tmp_path / "vars", {"OWN": "mine"}) == expected


@pytest.mark.parametrize(
    ("data", "code", "cause"),
    [
        (b"two words", "invalid-variable", "not NAME=VALUE"),
        (b"a.b=1", "invalid-variable", "'a.b'"),
        (b'A="open', "invalid-variable", "not closed"),
        (b'A="x \\"', "invalid-variable", "not closed"),
        (b'A="x" y', "invalid-variable", "goes on after its closing quote"),
        (b"A='x'; export B", "invalid-variable", "goes on after its closing quote"),
        (b"A=x\\ y", "invalid-variable", "escapes outside quotes"),
        (b"A=x\\", "invalid-variable", "escapes outside quotes"),
        (b"A=$'x\\n'", "invalid-variable", "escapes outside quotes"),
        (b"export A=1 B=2", "invalid-variable", "more of a shell's line"),
        (b"A=1; export A", "invalid-variable", "more of a shell's line"),
        (b"A=\xe9", "not-utf-8", "not UTF-8"),
    ],
)
def test_a_bad_env_file_names_the_line(tmp_path, data, code, cause):
    (tmp_path / "vars").write_bytes(b"OK=1\n" + data)
    with fails(code, "vars, line 2: ", cause):
        read_env_file(tmp_path / "vars", {})


@pytest.mark.parametrize(
    "line",
    [
        "A= # none",
        r'A="x \"y\""',
        r'A="a\\b \$c \n" # "why"',
        r"A='it'\''s'",
        "A=\"a\"b'c d'#e",
        'export A="";',
        "A=#x",
    ],
)
def test_a_line_in_the_shells_syntax_gets_the_shells_value(tmp_path, line):
    (tmp_path / "vars").write_text(line)
    shells = subprocess.check_output(["sh", "-c", '. ./vars; printf %s "$A"'], text=True)
    assert read_env_file(tmp_path / "vars", {}) == {"A": shells}


@pytest.mark.parametrize("value", ["x y", "$HOME", "8.0;9.0", '{"a": "b \\"c\\""}', r"C:\data", "-Da=1 b=2"])
def test_a_value_without_quotes_stays_as_it_is(tmp_path, value):
    (tmp_path / "vars").write_text(f"A={value}")
    assert read_env_file(tmp_path / "vars", {}) == {"A": value}


@pytest.mark.huge
def test_pip_install_user_works_apart_for_each_image_and_from_the_host(user, registry, python_image):
    pip = user.write(user.home / "pip.whl", next(WHEELS.glob("pip-*.whl")).read_bytes())
    with zipfile.ZipFile(user.home / "tool-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tool.py", "def main(): print('installed')")
        wheel.writestr("tool-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tool\nVersion: 1\n")
        wheel.writestr("tool-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("tool-1.dist-info/entry_points.txt", "[console_scripts]\ntool = tool:main\n")
        wheel.writestr("tool-1.dist-info/RECORD", "")
    user("run", python_image, "python", f"{pip}/pip", "install", "--user", "--no-index", wheel.filename)
    assert user("run", python_image, "tool").stdout == "installed\n"

    site = user(
        "run", "--env", f"PYTHONUSERBASE={user.home}/.local", python_image, "python", "-m", "site", "--user-site"
    )
    user.write(Path(site.stdout.strip(), "tool.py"), "# the host's")
    layers = [software.busybox(), software.python(), layer(file("other"))]
    other = registry.push("test/python:other", Image(layers, {"Env": software.PYTHON_ENV}))
    assert "No module named 'tool'" in user("run", other, "python", "-c", "import tool", status=1).stderr


SHOW_GPU = ("sh", "-c", "echo ${TRITON_LIBCUDA_PATH-unset}; ls /.singularity.d/libs")
WITH_GPU, WITHOUT = "/.singularity.d/libs\nlibcuda.so.1\n", "unset\n"
GRANTED = {"SLURM_JOB_ID": "7", "CUDA_VISIBLE_DEVICES": "0"}


@pytest.fixture
def driver(user, outside):
    if os.path.exists("/proc/driver/nvidia"):
        pytest.skip("this node has a real driver")
    return stand_in_driver(outside / "driver")


def test_a_node_with_a_driver_gets_nv(anyone, image, driver):
    assert anyone("run", image, *SHOW_GPU).stdout == WITHOUT
    assert anyone("run", image, *SHOW_GPU, env={"PATH": f"{driver}:{anyone.env['PATH']}"}).stdout == WITH_GPU


@pytest.mark.parametrize(
    ("flags", "env", "expected", "note"),
    [
        ([], GRANTED, WITH_GPU, ""),
        ([], {"SLURM_JOB_ID": "7"}, WITHOUT, "this Slurm job was granted no GPU"),
        ([], {"_CONDOR_JOB_AD": "x", "CUDA_VISIBLE_DEVICES": "10000"}, WITHOUT, "this HTCondor job was granted no GPU"),
        (["--gpu"], {"SLURM_JOB_ID": "7"}, WITH_GPU, ""),
        ([], {"SLURM_JOB_ID": "7", "SIFMAN_GPU": "always"}, WITH_GPU, ""),
        (["--no-gpu"], GRANTED, WITHOUT, ""),
        ([], {**GRANTED, "SIFMAN_GPU": "never"}, WITHOUT, "was granted GPUs but will get none"),
        ([], {"TRITON_LIBCUDA_PATH": "/mine"}, "/mine\nlibcuda.so.1\n", ""),
    ],
)
def test_a_job_gets_gpus_only_with_a_grant_or_an_override(user, image, driver, flags, env, expected, note):
    user("pull", image)
    done = user("run", *flags, image, *SHOW_GPU, env={**env, "PATH": f"{driver}:{user.env['PATH']}"})
    assert done.stdout == expected
    notes = [line for line in done.stderr.splitlines() if line.startswith("sifman:")]
    assert [note in line for line in notes] == ([True] if note else [])


def test_always_use_nv_gives_no_gpu_to_a_job_without_a_grant(anyone, runtime, image, driver):
    anyone.setup, anyone.env["PATH"] = runtime.configured(anyone, always_use_nv="yes"), f"{driver}:{anyone.env['PATH']}"
    bare = anyone.call(runtime.program, "exec", anyone("pull", image).stdout.strip(), *SHOW_GPU)
    assert "libcuda" in bare.stdout
    assert anyone("run", image, *SHOW_GPU, env={"SLURM_JOB_ID": "7"}).stdout == WITHOUT


def test_a_grant_without_a_driver_is_pointed_out(user, image, driver):
    assert "no NVIDIA driver" in user("run", image, "true", env=GRANTED).stderr
