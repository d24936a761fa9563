from tests.lab.projects import base, equip, index, project, tool, uv_folder  # noqa: F401
