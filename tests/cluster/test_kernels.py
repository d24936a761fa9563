import json
import sys

import pytest

from tests.lab import software
from tests.lab.images import Image

# A real Jupyter client.
CLIENT = """
from jupyter_client.manager import start_new_kernel

def run(code):
    texts = []
    hook = lambda message: texts.append(message["content"].get("text", ""))
    status = client.execute_interactive(code, output_hook=hook, timeout=60)["content"]["status"]
    print(status, "".join(texts).strip())

manager, client = start_new_kernel(kernel_name="notebook-1", startup_timeout=100)
try:
    run("x = 41; print(open('/etc/os-release').read())")
    # In short naps, because Python misses a signal that comes just as a sleep begins until that sleep is over.
    client.execute("import time; print('asleep', flush=True)\\nwhile True: time.sleep(0.1)", stop_on_error=False)
    while client.get_iopub_msg(timeout=60)["content"].get("text") is None:
        pass
    manager.interrupt_kernel()
    print(client.get_shell_msg(timeout=60)["content"]["ename"])
    run("import decimal; print(x + 1)")
    manager.restart_kernel()
    client.wait_for_ready(timeout=100)
    run("print('x' in dir())")
finally:
    manager.shutdown_kernel()
"""


@pytest.mark.slow
@pytest.mark.huge
def test_a_cell_runs_in_the_image_and_interrupt_and_restart_work(sifman, registry):
    layers = [software.busybox(), software.python(), software.packages("ipykernel")]
    sifman("kernel", "add", registry.push("test/notebook:1", Image(layers, {"Env": software.PYTHON_ENV})))
    printed = sifman.call(sys.executable, "-c", CLIENT).stdout
    assert printed.splitlines() == ["ok ID=testimage", "KeyboardInterrupt", "ok 42", "ok False"]
    assert json.loads(sifman("ls", "--json").stdout)[0]["holds"][0].startswith("kernel notebook-1")
    sifman("kernel", "rm", "notebook-1")
    assert json.loads(sifman("kernel", "ls", "--json").stdout) == json.loads(sifman("ls", "--json").stdout)[0]["holds"]


def test_an_image_without_ipykernel_is_told_how_to_get_it(sifman, python_image, home):
    message = sifman("kernel", "add", python_image, status=1, code="missing-in-image").stderr
    assert f"try: sifman run {python_image} python3 -m pip install --user ipykernel" in message
    assert not (home / ".local/share/jupyter").exists()


def test_an_ordinary_user_gets_a_kernel_that_starts_in_the_image(user, python_image):
    user.write(user.home / "ipykernel.py", "__version__ = '6.29'")
    start = f"{user('kernel', 'add', python_image).stdout.strip()}/start"
    assert user.call(start, "-c", "print(open('/etc/os-release').read())").stdout.strip() == "ID=testimage"


@pytest.mark.huge
def test_somebody_elses_kernel_stays(sifman, python_image, home):
    theirs = sifman.write(home / ".local/share/jupyter/kernels/python-3/kernel.json", '{"argv": []}')
    sifman.write(home / "ipykernel.py", "__version__ = '5.5'")
    assert f"{theirs.parent} " in sifman("kernel", "add", python_image, status=1, code="foreign-file").stderr
    sifman("kernel", "rm", "python-3", status=1, code="no-such-kernel")
    assert theirs.read_text() == '{"argv": []}'
