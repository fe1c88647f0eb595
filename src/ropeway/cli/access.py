"""The flags of `ropeway serve` that say who may reach it."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import BadParameter

from ropeway.cli import groups
from ropeway.server.access import ApiKeys
from ropeway.server.http.tls import Tls
from ropeway.server.key_file import parse_key_file, read_text

Keys = Annotated[
    list[str] | None,
    groups.access(
        metavar="KEY[:PRIORITY]",
        help="A key that clients must send, and the highest class that it may use: background, "
        "normal, high or critical. Repeat for several.",
    ),
]
KeyFile = Annotated[
    Path | None,
    groups.access(
        exists=True,
        dir_okay=False,
        help="A file of such keys, one a line. It is read again when it changes.",
    ),
]
Certificate = Annotated[
    Path | None,
    groups.access(
        exists=True, dir_okay=False, help="A PEM certificate chain. Turns TLS on for all ports."
    ),
]
PrivateKey = Annotated[
    Path | None,
    groups.access(
        exists=True,
        dir_okay=False,
        help="The certificate's private key, as PEM.",
        show_default="in --ssl-certfile",
    ),
]
ClientAuthorities = Annotated[
    Path | None,
    groups.access(
        exists=True,
        dir_okay=False,
        help="Admit only clients with a certificate from the authorities in this PEM file.",
    ),
]
Origins = Annotated[
    list[str] | None,
    groups.access(
        metavar="ORIGIN",
        help="Let pages from this origin, or * for any, call the server. Repeat for several.",
    ),
]
Hosts = Annotated[
    list[str] | None,
    groups.access(
        metavar="NAME",
        help="A name by which clients may call a server without keys. * stands for any text. "
        "Repeat for several.",
        show_default="addresses and local names",
    ),
]
NoKey = Annotated[
    bool,
    groups.access("--no-api-key", help="Listen beyond loopback with no key, open to anyone there."),
]


def read_keys(given: Sequence[str] | None, file: Path | None) -> ApiKeys:
    """A source that was named and holds no key is an error, and never an open server."""
    for variable in ("ROPEWAY_API_KEY", "ROPEWAY_API_KEY_FILE"):
        if not (given or file or os.environ.get(variable, "unset").strip()):
            raise BadParameter(f"{variable} is set, but empty.")
    entries = [entry for value in given or () for entry in value.removesuffix(",").split(",")]
    try:
        if file is None:
            return ApiKeys(entries)
        saved = parse_key_file(read_text(file), file)
        # A pipe can be read only once. A symlink is left as it is, since it may be swapped.
        return ApiKeys(entries, saved, file.absolute() if file.is_file() else None)
    except ValueError as error:
        raise BadParameter(str(error)) from None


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
