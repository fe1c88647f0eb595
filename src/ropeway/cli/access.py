"""The flags of `ropeway serve` that say who may reach it."""

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from ropeway.server.access import ApiKeys
from ropeway.server.http.tls import Tls

_log = logging.getLogger(__name__)

Keys = Annotated[
    list[str] | None,
    Option(
        metavar="KEY[:PRIORITY]",
        help="A key that clients must send, and the highest class that it may use. Repeat for "
        "several.",
    ),
]
KeyFile = Annotated[
    Path | None, Option(exists=True, dir_okay=False, help="A file of such keys, one a line.")
]
Certificate = Annotated[
    Path | None,
    Option(
        exists=True, dir_okay=False, help="A PEM certificate chain. Turns TLS on for all ports."
    ),
]
PrivateKey = Annotated[
    Path | None,
    Option(exists=True, dir_okay=False, help="Its private key, unless that is in the same file."),
]
ClientAuthorities = Annotated[
    Path | None,
    Option(exists=True, dir_okay=False, help="Admit only clients with a certificate from these."),
]
Origins = Annotated[
    list[str] | None,
    Option(
        metavar="ORIGIN",
        help="Let pages from this origin, or * for any, call the server. Repeat for several.",
    ),
]
Hosts = Annotated[
    list[str] | None,
    Option(
        metavar="NAME",
        help="A name by which clients may call a server without keys. * stands for any text. "
        "Repeat for several.",
    ),
]
NoKey = Annotated[
    bool, Option("--no-api-key", help="Listen beyond loopback with no key, open to anyone there.")
]


def read_keys(given: Sequence[str] | None, file: Path | None) -> ApiKeys:
    """A source that was named and holds no key is an error, and never an open server."""
    for variable in ("ROPEWAY_API_KEY", "ROPEWAY_API_KEY_FILE"):
        if not (given or file or os.environ.get(variable, "unset").strip()):
            raise BadParameter(f"{variable} is set, but empty.")
    entries = [entry for value in given or () for entry in value.removesuffix(",").split(",")]
    try:
        return ApiKeys(entries + (_saved_keys(file) if file else []))
    except ValueError as error:
        raise BadParameter(str(error)) from None


def _saved_keys(file: Path) -> list[str]:
    lines = map(str.strip, file.read_text("utf-8-sig", "replace").splitlines())
    if not (entries := [line for line in lines if line and not line.startswith("#")]):
        raise BadParameter(f"{file} holds no API key.")
    try:
        ApiKeys(entries)
    except ValueError as error:
        raise BadParameter(f"In {file}, read as UTF-8: {error}") from None
    for number, entry in enumerate(entries, start=1):
        if "," in entry:
            _log.warning("API key %d of %s includes a comma: each line is one key", number, file)
    return entries


def read_tls(certificate: Path | None, key: Path | None, authorities: Path | None) -> Tls | None:
    if certificate is None and (key or authorities):
        raise BadParameter("--ssl-keyfile and --ssl-ca-certs need --ssl-certfile.")
    return Tls(certificate, key, authorities) if certificate else None


def read_origins(given: Sequence[str] | None) -> list[str]:
    """Spelt as browsers send them, since they are compared as text."""
    origins = [origin.lower().removesuffix("/") for origin in given or ()]
    for origin in origins:
        if origin != "*" and not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/?#*,\s]+", origin):
            raise BadParameter(f"--allowed-origin {origin!r} must be * or like https://host:port.")
    return [re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin) for origin in origins]


def read_hosts(given: Sequence[str] | None) -> list[str]:
    for host in given or ():
        if not re.fullmatch(r"[\w*.-]+", host, re.ASCII):
            raise BadParameter(f"--allowed-host {host!r} must be a name, with no scheme or port.")
    return [host.removesuffix(".") for host in given or ()]
