"""Signatures that real cosign has made, in both of its formats."""

import base64
import json
import secrets
import sys

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

import sifman as api
from sifman.base.public_key import read_public_keys
from sifman.images.gc import collect_garbage
from sifman.images.update import update_tag
from sifman.images.verify import verify_images
from tests.lab.cosign import FORMATS, Signer
from tests.lab.errors import fails
from tests.lab.front import LOGINS, Reply
from tests.lab.images import OCI, Image, Index, marked
from tests.lab.sessions import PULL, new_session
from tests.lab.sites import adopt, opened, site  # noqa: F401
from tests.lab.software import busybox
from tests.lab.trees import mark_in
from tests.launcher.test_starts import Starter

# ruff: noqa: F811

IMAGE = marked("signed")
INDEX = Index([IMAGE, marked("signed", architecture="s390x")])


@pytest.fixture(scope="module")
def publisher(tmp_path_factory):
    return Signer.new(tmp_path_factory.mktemp("publisher"))


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    return Signer.new(tmp_path_factory.mktemp("stranger"))


@pytest.fixture(scope="module")
def signed(registry, publisher):
    """For each format, the name of an index that the publisher has signed."""
    names = {format: f"nvcr.io/signed/{format}:1" for format in FORMATS}
    for format, name in names.items():
        registry.push(name, INDEX)
        publisher.sign(registry, name, INDEX.digest, format)
    return names


@pytest.fixture
def name(front):
    """The same index in a repository that has no signature yet."""
    return front.push(f"nvcr.io/signed/{secrets.token_hex(4)}:1", INDEX)


@pytest.fixture
def strict(site, front, publisher):
    site.require_signature("nvcr.io/signed", publisher.key)
    return site


def manifest_at(registry, name):
    repository, _, version = name.partition(":")
    url = f"{registry.url}/v2/{repository}/manifests/{version}"
    return registry.session.get(url, headers={"Accept": f"{OCI['manifest']}, {OCI['index']}"})


def signature_tag(name, digest, format):
    return f"{name.partition(':')[0]}:{digest.replace(':', '-')}{'.sig' if format == 'old' else ''}"


@pytest.mark.parametrize("format", FORMATS)
def test_a_signed_image_is_pulled_and_then_runs_offline_under_every_name(strict, signed, publisher, format, front):
    image = api.pull(signed[format])
    assert str(publisher.key) in api.info(signed[format]).signer
    front.reset()
    for name in (signed[format], image.digest, opened(signed[format]).pinned_reference, image.path):
        assert mark_in(opened(name).container.path) == "signed"
    assert front.requests == []


def test_an_unsigned_image_is_refused_before_any_layer(strict, name, publisher, front):
    with fails("not-signed", name, "nvcr.io/signed", strict.policy_file, publisher.key, "no signature"):
        api.pull(name)
    assert (front.downloads(IMAGE.layers[0].digest), api.ls()) == ([], [])
    assert api.info(api.pull(front.push("nvcr.io/elsewhere/a:1", IMAGE)).name).signer is None
    with fails("not-signed"):  # although the store now has the very image
        api.pull(name)


@pytest.mark.parametrize("format", FORMATS)
def test_another_keys_signature_does_not_count(site, front, signed, publisher, stranger, format):
    site.require_signature("nvcr.io", stranger.key)
    with fails("not-signed", stranger.key, "not made with that key"):
        api.pull(signed[format])
    assert front.downloads(IMAGE.layers[0].digest) == []
    site.require_signature("nvcr.io", stranger.key, publisher.key)
    assert mark_in(api.pull(signed[format]).path) == "signed"
    site.require_signature("nvcr.io", stranger.key)
    with fails("not-signed"):
        opened(signed[format])


@pytest.mark.parametrize("format", FORMATS)
def test_the_signature_of_another_image_does_not_count(strict, signed, registry, front, format):
    other = marked("other")
    name = front.push(signed[format].replace(":1", ":other"), other)
    genuine = manifest_at(registry, signature_tag(name, INDEX.digest, format))
    registry.push_manifest(signature_tag(name, other.digest, format), genuine.content, genuine.headers["Content-Type"])
    with fails("not-signed", "another image"):
        api.pull(name)
    assert front.downloads(other.layers[0].digest) == []


def test_an_attestation_is_no_signature(strict, name, publisher, registry):
    publisher.attest(registry, name, INDEX.digest)
    with fails("not-signed", "no signature"):
        api.pull(name)


@pytest.mark.huge
@pytest.mark.parametrize("format", FORMATS)
def test_the_platforms_signature_counts_and_is_found_among_others(strict, name, publisher, stranger, registry, format):
    for signer in (stranger, publisher):
        signer.sign(registry, name, IMAGE.digest, format)
    assert mark_in(api.pull(name).path) == "signed"
    with fails("not-signed"):
        api.pull(name, platform="s390x")


def test_a_malformed_signature_hides_no_good_one(strict, name, publisher, registry):
    publisher.sign(registry, name, INDEX.digest, "old")
    tag = signature_tag(name, INDEX.digest, "old")
    manifest = manifest_at(registry, tag).json()
    good = manifest["layers"][0]
    manifest["layers"][:0] = [
        {**good, "annotations": dict.fromkeys(good["annotations"], it)} for it in ("é", "", "AAAA")
    ]
    registry.push_manifest(tag, json.dumps(manifest), OCI["manifest"])
    assert mark_in(api.pull(name).path) == "signed"


def test_a_registry_may_list_the_bundle_as_a_referrer(strict, signed, registry, front):
    """The lab's registry cannot, so the front answers with the list that cosign has put under a tag."""
    tag = signature_tag(signed["new"], INDEX.digest, "new")
    referrers = manifest_at(registry, tag).json()
    referrers["manifests"][0]["artifactType"] = "application/vnd.dev.sigstore.bundle.v0.3+json"

    def answer(request, reply):
        if request.path.endswith(f"/referrers/{INDEX.digest}"):
            return Reply(200, json.dumps(referrers).encode())
        return Reply(404) if request.path.endswith(tag.partition(":")[2]) else None

    front.tamper = answer
    assert mark_in(api.pull(signed["new"]).path) == "signed"


@pytest.mark.parametrize("format", FORMATS)
def test_a_lock_files_digest_is_vouched_for_by_its_signed_index(strict, signed, format):
    assert mark_in(api.pull(signed[format].replace(":1", f"@{IMAGE.digest}")).path) == "signed"


def test_a_mirror_without_the_signature_yields_to_the_registry(strict, signed, front, monkeypatch):
    front.push("mirror.example.org/signed/old:1", marked("forged"))
    monkeypatch.setenv("SIFMAN_MIRRORS", "nvcr.io=mirror.example.org")
    assert mark_in(api.pull(signed["old"]).path) == "signed"


def test_update_does_not_follow_a_tag_to_an_unsigned_image(strict, signed, front):
    name = front.push(signed["old"].replace(":1", ":moving"), INDEX)
    api.pull(name)
    front.push(name, marked("unsigned"))
    with fails("not-signed"):
        update_tag(name, new_session(), PULL, check=False)
    assert mark_in(api.path(name)) == "signed"


def test_an_image_from_before_the_rule_gets_its_signature_once(site, signed, publisher, front, monkeypatch):
    with site.administered():
        api.pull(signed["new"])
        unsigned = api.pull(front.push("nvcr.io/signed/never:1", marked("never")))
    site.require_signature("nvcr.io/signed", publisher.key)
    for name in (unsigned.name, unsigned.digest, unsigned.path):
        with fails("not-signed", "no signature"):
            opened(name)
    with monkeypatch.context() as patch, fails("not-signed", "the store keeps none"):
        patch.setenv("SIFMAN_OFFLINE", "1")
        opened(signed["new"])

    front.reset()
    with site.administered():
        api.pull(signed["new"])
    assert front.downloads(IMAGE.layers[0].digest) == []
    monkeypatch.setenv("SIFMAN_OFFLINE", "1")
    assert opened(signed["new"]).stored.store.root == site.store


def test_an_imported_file_never_counts_as_signed(strict, signed):
    api.pull(signed["old"], output="copy.sif")
    api.rm(signed["old"])
    digest = adopt("copy.sif", name=signed["new"], resolved=INDEX.digest)
    for name in (signed["new"], digest, signed["new"].replace(":1", f"@{INDEX.digest}")):
        with fails("not-signed"):
            opened(name)
    assert update_tag(signed["new"], new_session(), PULL, check=False).new == IMAGE.digest
    assert opened(signed["new"]).stored.record.converted


def test_a_built_image_keeps_its_bases_signature_when_the_base_goes(strict, signed, tmp_path, store, monkeypatch):
    (tmp_path / "Dockerfile").write_text(f"FROM {signed['old']}\nENV A=b\n")
    api.build("Dockerfile", name="mine")
    (store / "store.json").write_text('{"format": 1, "grace": 0}')
    assert [it.names for it in collect_garbage(new_session()).removed] == [[signed["old"]]]
    monkeypatch.setenv("SIFMAN_OFFLINE", "1")
    assert mark_in(opened("mine").container.path) == "signed"
    api.rm("mine")
    collect_garbage(new_session())
    assert list((store / "signatures").iterdir()) == []


def test_sharing_a_private_image_shares_its_signature(strict, front, registry, publisher, tmp_path, monkeypatch):
    name = front.push("nvcr.io/signed/private:1", INDEX)
    publisher.sign(registry, name, INDEX.digest)
    monkeypatch.setenv("SIFMAN_STORE", str(tmp_path / "group"))
    monkeypatch.setenv("NGC_API_KEY", LOGINS["nvcr.io"][1])
    assert api.pull(name).private
    assert list((tmp_path / "group").glob("signatures/*")) == []
    api.pull(name, share=True)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "colleague"))
    monkeypatch.setenv("SIFMAN_OFFLINE", "1")
    assert mark_in(opened(name).container.path) == "signed"


def test_verify_checks_the_kept_signature_without_the_registry(strict, signed, store, front):
    api.pull(signed["new"])
    front.reset()

    def statuses(repair=False):
        return [result.status for result in verify_images([], new_session(), PULL, repair=repair)]

    assert statuses() == ["ok"]
    (file,) = (store / "signatures").iterdir()
    kept = json.loads(file.read_text())
    forged = base64.b64decode(kept["message"]).replace(b"{", b"{ ", 1)
    file.write_text(json.dumps({**kept, "message": base64.b64encode(forged).decode()}))
    assert (statuses(), statuses(repair=True), front.requests) == (["damaged"], ["repaired"], [])
    assert api.info(signed["new"]).signer is None


def test_without_the_library_nothing_passes_unchecked(strict, signed, monkeypatch):
    monkeypatch.setitem(sys.modules, "cryptography.exceptions", None)
    with fails("missing-package", "cryptography"):
        api.pull(signed["old"])


def test_a_damaged_key_and_one_of_another_kind_are_named(site, signed, front):
    other_kind = ed25519.Ed25519PrivateKey.generate().public_key()
    site.require_signature("nvcr.io", "key.pub")
    for pem in (
        b"-----BEGIN PUBLIC KEY-----\nMFkwEwYH\n-----END PUBLIC KEY-----\n",
        other_kind.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo),
    ):
        (site.folder / "key.pub").write_bytes(pem)
        with fails("invalid-key", site.folder / "key.pub"):
            api.pull(signed["old"])


@pytest.mark.huge
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", ["RSA", "P-384", "P-521"])
def test_other_kinds_of_key(site, name, registry, tmp_path, kind, format):
    private = {
        "RSA": lambda: rsa.generate_private_key(65537, 3072),
        "P-384": lambda: ec.generate_private_key(ec.SECP384R1()),
        "P-521": lambda: ec.generate_private_key(ec.SECP521R1()),
    }[kind]()
    pem = private.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    signer = Signer.new(tmp_path / "signer", pem)
    signer.sign(registry, name, INDEX.digest, format)
    site.require_signature("nvcr.io", signer.key)
    assert mark_in(api.pull(name).path) == "signed"


@pytest.mark.huge
def test_pull_with_a_key_needs_no_policy(sifman, signed, name, publisher, stranger, front):
    sifman("pull", "--key", stranger.key, signed["new"], status=1, code="not-signed")
    sifman("pull", "--key", publisher.key, name, status=1, code="not-signed")
    sifman("pull", "--key", publisher.folder / "cosign.key", name, status=1, code="invalid-key")
    sifman("pull", "--key", publisher.key, "oci-archive:any.tar", status=1, code="not-signed")
    sifman("pull", "--key", publisher.key, signed["new"])
    assert read_public_keys(publisher.key)[0].fingerprint[:16] in sifman("info", signed["new"]).stdout
    assert str(publisher.key) in json.loads(sifman("info", "--json", signed["new"]).stdout)["signer"]
    sifman("pull", "--key", stranger.key, signed["new"], status=1, code="not-signed")


@pytest.mark.huge
def test_a_start_of_a_signed_image_loads_no_cryptography(strict, sifman, front, registry, publisher):
    image = Image([busybox()])
    name = front.push("nvcr.io/signed/busybox:1", image)
    publisher.sign(registry, name, image.digest)
    sifman("pull", name)
    start = Starter(sifman)
    assert start("run", name, "echo", "ran", env={"SIFMAN_SHARED_MOUNT": "0"}) == "ran\n"
    assert not start.was_replayed
    assert not {"cryptography", "requests"} & start.loaded
