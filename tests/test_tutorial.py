"""The tutorial. An ordinary account types its commands into one shell, and must see the output that the page shows."""

import re
import shlex

import pytest

from tests.lab import software
from tests.lab.front import proxy
from tests.lab.images import Image, file, layer
from tests.lab.manual import own_clone
from tests.lab.packages import TENSORFLOW
from tests.lab.registry import distribution
from tests.lab.tools import CHECKOUT

CUDA_OF_TAG = {"25.02-tf2-py3": "12.8.0", "24.10-tf2-py3": "12.6.2", "21.12-tf2-py3": "11.5.0"}
END_OF_OUTPUT = "-- end of output --"
# What differs from run to run, or from machine to machine.
VARYING = {
    r"\b[0-9a-f]{12,64}\b": "DIGEST",
    r"\b[0-9.]+ [kMGT]?B\b": "SIZE",
    r"\b[0-9.]+ s\b": "TIME",
    r"(?m)^[0-9]+$|(?<=/sifman-)[0-9]+(?=\.log)": "JOB",
    r"\bn[12]\b": "NODE",
    r"(?m)^srun: job [0-9]+ .*\n": "",  # it had to wait for a node
    r"(\b(GenuineIntel|AuthenticAMD) )?\b(amd64|arm64|ppc64le)\b": "CPU",
    r"(?m)^warn( +store .* free), which is little .*\n.*try: .*": r"ok\1",  # the disk that the tests run on
    r"(?<=\S) +": " ",  # a table's columns are as wide as what is in them
}


def steps():
    """Return each command of the page with the output shown. A block of Python is saved as train.py."""
    pairs = []
    for language, text in re.findall(r"(?s)```(\w+)\n(.*?)```", (CHECKOUT / "docs/tutorial.md").read_text()):
        if language == "python":
            pairs.append((f"printf %s {shlex.quote(text)} > train.py", ""))
        else:
            pairs += re.findall(r"(?m)^\$ (.*)\n((?:[^$].*\n)*)", text)
    return pairs


def comparable(output):
    """Return the output with a placeholder for everything that varies."""
    for pattern, placeholder in VARYING.items():
        output = re.sub(pattern, placeholder, output)
    return output


@pytest.fixture
def ngc(user, tmp_path):
    """nvcr.io with the page's three tags. The suite's own registry would also list those that other tests push."""
    layers = [software.busybox(), software.python(), layer(file(f"{software.SITE_PACKAGES}/tensorflow.py", TENSORFLOW))]
    with distribution(tmp_path) as registry, proxy(registry, user.home.parent) as front:
        for tag, cuda in CUDA_OF_TAG.items():
            image = Image(layers, {"Env": [*software.PYTHON_ENV, f"CUDA_VERSION={cuda}"]})
            front.push(f"nvcr.io/nvidia/tensorflow:{tag}", image)
        user.env |= {"https_proxy": front.url, "SSL_CERT_FILE": front.ca_file}
        yield


@pytest.mark.xdist_group("slurm")
def test_the_commands_give_the_output_shown(user, ngc, cluster, outside, apptainer):
    user.env |= cluster
    clone = own_clone(user)
    commands = [command for command, _ in steps()]
    assert commands[-1] == "cat sifman-*.log"  # the whole page was read
    script = "set -e; exec 2>&1\n" + "".join(f"{command}\necho {END_OF_OUTPUT}\n" for command in commands)

    screen = user.call("bash", "-c", script.replace("/scratch/$USER", str(outside)), cwd=clone).stdout

    on_the_page = {user.home: "/home/you", outside: "/scratch/you", apptainer.bin: "/sw/apptainer/bin"}
    for real, shown in on_the_page.items():
        screen = screen.replace(str(real), shown)
    screen = re.sub(rf"(?<= ){user.account.pw_name}(?= )", "you", screen)
    *outputs, _ = screen.split(f"{END_OF_OUTPUT}\n")
    seen = [(command, comparable(output)) for command, output in zip(commands, outputs)]
    assert seen == [(command, comparable(output)) for command, output in steps()]
