"""Every error has a code, and the manual lists exactly the codes that there are."""

import ast
import re

from tests.lab.tools import CHECKOUT

GENERAL = ("SifmanError", "NotFoundError", "StoreError")
"""The classes whose own code is too vague for sifman's use."""


def source_nodes():
    for file in sorted((CHECKOUT / "sifman").rglob("*.py")):
        yield from ((file, node) for node in ast.walk(ast.parse(file.read_bytes())))


def test_no_error_goes_without_a_code_of_its_own():
    calls = [(file, node) for file, node in source_nodes() if isinstance(node, ast.Call)]
    errors = [(file, call) for file, call in calls if getattr(call.func, "id", "") in GENERAL]
    assert errors
    without = [(file.name, call.lineno) for file, call in errors if "code" not in [word.arg for word in call.keywords]]
    assert without == []


def test_the_manual_lists_each_code_once():
    codes = set()
    for _, node in source_nodes():
        if isinstance(node, ast.Call) and getattr(node.func, "id", "").endswith("Error"):
            values = [word.value for word in node.keywords if word.arg == "code"]
        elif isinstance(node, ast.ClassDef) and node.name.endswith("Error"):
            values = [line.value for line in node.body if isinstance(line, ast.Assign) and line.targets[0].id == "code"]
        elif isinstance(node, ast.FunctionDef) and node.name == "code_of_os_error":
            values = [line.value for line in ast.walk(node) if isinstance(line, ast.Return)]
        elif isinstance(node, ast.Assign) and getattr(node.targets[0], "id", "") in ("INVALID", "_INVALID"):
            values = [node.value]  # the code for all faults in one kind of file
        else:
            continue
        codes |= {value.value for value in values if isinstance(value, ast.Constant)}
    listed = re.findall(r"(?m)^\| `([\w-]+)` \|", (CHECKOUT / "docs/errors.md").read_text())
    assert sorted(listed) == sorted(codes)
