"""What release 0.1.0 generated. These texts never change: every later version must run them as they are."""

import json
import sys

WRAPPER = """\
#!/bin/sh
exec PYTHON -I -c 'from sifman.cli.wrapper import main; main()' \\
    '{"format": 1, "image": "IMAGE", "shell": false, "binds": [{"source": "HOME", "destination": "/mnt", "reason": "--bind", "options": ["ro"]}], "env": {"A": "b"}, "entrypoint": false, "store": "HOME/.local/share/sifman", "runtime": "/no/apptainer"}' \\
    sh "$@"
"""  # noqa: E501
MODULE = """{"format": 1, "name": "tool/1", "image": "IMAGE", "pinned": "IMAGE", "commands": ["sh"], "syntax": "tcl",
"extras": {"binds": [], "env": {"A": "b"}, "entrypoint": false}}"""
KERNEL = """{"argv": ["HOME/k/one/start", "-m", "ipykernel_launcher", "-f", "{connection_file}"], "language": "python",
"display_name": "one", "interrupt_mode": "message", "metadata": {"sifman": {"image": "IMAGE", "pinned": "IMAGE"}}}"""


def test_a_wrapper_a_module_and_a_kernel_of_format_1_work(sifman, image, home):
    def write(name, text):
        text = text.replace("PYTHON", sys.executable).replace("HOME", str(home)).replace("IMAGE", image)
        return sifman.write(home / name, text, 0o755)

    assert sifman.call(write("wrapper", WRAPPER), "-c", "echo $A; ls /mnt/wrapper").stdout == "b\n/mnt/wrapper\n"
    write("m/.sifman/tool@1/module.json", MODULE)
    sifman("module", "refresh", "--dir", "m")
    assert sifman.call(home / "m/.sifman/tool@1/bin/sh", "-c", "echo $A").stdout == "b\n"
    write("k/one/kernel.json", KERNEL)
    assert [item["pinned"] for item in json.loads(sifman("kernel", "ls", "--dir", "k", "--json").stdout)] == [image]
