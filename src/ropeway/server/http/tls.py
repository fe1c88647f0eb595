"""The certificate that HTTP and gRPC both present."""

import ssl
from dataclasses import dataclass
from pathlib import Path

from ropeway.core.errors import RopewayError


@dataclass(frozen=True, slots=True)
class Tls:
    certificate_file: Path
    key_file: Path | None = None
    """None if the key is in the certificate's file."""
    client_authority_file: Path | None = None
    """If given, a client must present a certificate that one of these signed."""

    def context(self, protocol: str) -> ssl.SSLContext:
        """A server's SSL context that offers `protocol` by ALPN: `http/1.1` or `h2`."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols([protocol])
        try:
            # The empty password fails on an encrypted key, where OpenSSL would stop to ask.
            context.load_cert_chain(self.certificate_file, self.key_file, password="")
        except OSError as error:
            files = " and ".join(map(str, filter(None, (self.certificate_file, self.key_file))))
            raise RopewayError(
                f"Cannot read a PEM certificate and its unencrypted key from {files}: {error}"
            ) from None
        if self.client_authority_file:
            context.verify_mode = ssl.CERT_REQUIRED
            try:
                context.load_verify_locations(self.client_authority_file)
            except OSError as error:
                raise RopewayError(
                    f"Cannot read PEM certificates from {self.client_authority_file}: {error}"
                ) from None
        return context
