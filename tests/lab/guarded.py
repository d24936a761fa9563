"""Distribution's own TLS, passwords and Bearer tokens, over the storage of the open registry."""

import base64
import json
import ssl
import time
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs, urlsplit

import bcrypt
import trustme
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding

from tests.lab.registry import distribution
from tests.lab.servers import serving

USER, PASSWORD = "me", "pass: wörd $x"


@contextmanager
def guarded(folder, storage, *, tls, auth):
    """Yields the host. With `tls`, folder/ca.pem is its authority."""
    http, sections = {}, {}
    with ExitStack() as stack:
        if tls:
            authority = trustme.CA()
            authority.cert_pem.write_to_path(folder / "ca.pem")
            authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
            http["tls"] = dict.fromkeys(("certificate", "key"), str(folder / "server.pem"))
        if auth == "htpasswd":
            (folder / "htpasswd").write_bytes(f"{USER}:".encode() + bcrypt.hashpw(PASSWORD.encode(), bcrypt.gensalt(4)))
            sections["auth"] = {"htpasswd": {"realm": "lab", "path": str(folder / "htpasswd")}}
        elif auth == "token":
            signer = trustme.CA(key_type=trustme.KeyType.RSA)
            signer.cert_pem.write_to_path(folder / "signer.pem")
            realm = f"http://127.0.0.1:{stack.enter_context(serving(_token_service(signer))).server_port}/token"
            bundle = str(folder / "signer.pem")
            sections["auth"] = {"token": {"realm": realm, "service": "lab", "issuer": "lab", "rootcertbundle": bundle}}
        yield stack.enter_context(distribution(folder, storage, http, **sections)).host


def _token_service(signer):
    key = serialization.load_pem_private_key(signer.private_key_pem.bytes(), None)
    certificate = base64.b64encode(ssl.PEM_cert_to_DER_cert(signer.cert_pem.bytes().decode())).decode()

    def encoded(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            login = self.headers.get("Authorization")
            if login not in (None, "Basic " + base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()):
                return self.send_error(401)
            scopes = [scope.split(":") for scope in parse_qs(urlsplit(self.path).query).get("scope", ()) if login]
            access = [{"type": "repository", "name": name, "actions": wanted.split(",")} for _, name, wanted in scopes]
            claims = {"iss": "lab", "aud": "lab", "sub": USER, "exp": int(time.time()) + 60, "access": access}
            header = {"typ": "JWT", "alg": "RS256", "x5c": [certificate]}
            signed = b".".join(encoded(json.dumps(part).encode()) for part in (header, claims))
            token = signed + b"." + encoded(key.sign(signed, padding.PKCS1v15(), hashes.SHA256()))
            self.send_response(200)
            self.end_headers()
            return self.wfile.write(b'{"token": "%s"}' % token)

        def log_message(self, *arguments):
            pass

    return Handler
