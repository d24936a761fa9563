"""`sifman login` and `sifman logout`."""

from __future__ import annotations

import os
import sys

import click

from sifman.base.pasted import strip_pasted
from sifman.base.reference import NGC, parse_host
from sifman.cli import output
from sifman.cli.session import open_session
from sifman.registry.authfile import own_authfile
from sifman.registry.credentials import NGC_USER
from sifman.registry.login import log_in, log_out

_LONGEST_SECRET_BYTES = 1 << 16


@click.command()
@click.argument("registry")
@click.option("-u", "--username", metavar="NAME", help="Not needed for nvcr.io.")
@click.option("--password-stdin", is_flag=True, help="Read the password or key from standard input.")
def login(registry: str, username: str | None, password_stdin: bool) -> None:
    """Check a key or password with a registry, and store it.

    Logins that you have with the NGC CLI, Apptainer, Docker, podman or enroot work without this.

    \b
      sifman login nvcr.io
      sifman login ghcr.io -u me --password-stdin < token.txt
    """
    host = parse_host(registry)
    if not username and host == NGC:  # an unquoted $oauthtoken arrives empty
        username = NGC_USER
    if not sys.stdin:
        raise click.UsageError("standard input is closed, so there is no way to read the password")
    if not password_stdin and not sys.stdin.isatty():
        raise click.UsageError("there is no terminal to ask on; use --password-stdin")
    if password_stdin and not username:
        raise click.UsageError("--password-stdin needs --username")
    username = username or click.prompt("User name", err=True).strip()
    secret = _read_secret() if password_stdin else _prompt_for_secret(username)
    if username == NGC_USER:
        secret = strip_pasted(secret)

    session = open_session()
    log_in(host, user=username, secret=secret, settings=session.settings, environ=session.environ)
    output.say(f"logged in to {host}; the login is in {own_authfile(session.environ)}")


@click.command()
@click.argument("registry")
def logout(registry: str) -> None:
    """Forget the login that sifman login stored.

    \b
      sifman logout nvcr.io
    """
    host = parse_host(registry)
    if log_out(host, os.environ):  # it needs no settings, so broken ones cannot keep a login stored
        output.say(f"logged out of {host}")
    else:
        output.say(f"sifman had no login of its own for {host}")


def _read_secret() -> str:
    """Return the secret on standard input, without the byte order mark and the line ending that an editor may add."""
    text = os.fsdecode(sys.stdin.buffer.read(_LONGEST_SECRET_BYTES))
    return text.removeprefix("\N{BYTE ORDER MARK}").strip("\r\n")


def _prompt_for_secret(username: str) -> str:
    label = "NGC API key" if username == NGC_USER else "Password or token"
    secret: str = click.prompt(label, hide_input=True, err=True)
    return secret
