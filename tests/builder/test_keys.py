"""A build key that changes would rebuild every user's image."""

import hashlib

from sifman.store.store import Store
from tests.lab.images import HOST


def test_the_key_is_the_hash_of_the_documented_json(sifman, store, home):
    sifman.write(home / "Dockerfile", "FROM scratch\nWORKDIR /app\n")
    path = sifman("build", "Dockerfile", "--name", "mine").stdout.strip()
    search_path = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
    text = (
        '{"bases": [], "builder": 1, "private": false, "recipe": {"kind": "dockerfile", "stages": [{"config": '
        '{"cmd": [], "entrypoint": [], "env": {"PATH": "STANDARD"}, "fields": {"Env": ["PATH=STANDARD"], '
        '"WorkingDir": "/app"}, "labels": {}, "working_dir": "/app"}, "name": null, "parent": null, "steps": '
        '[{"contents": [], "copy": [], "destination": "/app", "mode": null, "stage": null}], "user": ""}]}}'
    ).replace("STANDARD", search_path)
    digest = Store(store).indexed_digest(f"sha256:{hashlib.sha256(text.encode()).hexdigest()}", f"linux/{HOST}")
    assert str(Store(store).path(digest)) == path
