from tests.lab.projects import base, project  # noqa: F401
