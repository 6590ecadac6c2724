"""The --ssl-* options. They are checked here, and the plugin applies them.

The plugin runs this module as a program to read the certificate and its key.
"""

import ssl
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tsvllm.errors import ConfigError


@dataclass(frozen=True)
class Tls:
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    ssl_ca_certs: str | None = None
    ssl_cert_reqs: int = 0
    ssl_ciphers: str | None = None
    enable_ssl_refresh: bool = False

    @property
    def is_on(self) -> bool:
        return bool(self.ssl_certfile)

    def properties(self) -> dict[str, object]:
        """The plugin's settings. Raises if the options cannot work."""
        if not self.ssl_certfile:
            # To serve plain HTTP would skip a guard that was asked for.
            if asked := [name for name, value in asdict(self).items() if value]:
                raise ConfigError(f"--{asked[0].replace('_', '-')} needs --ssl-certfile")
            return {}
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        keyfile = self.ssl_keyfile or self.ssl_certfile
        to_pkcs12(self.ssl_certfile, keyfile, "only a check")
        self._check_client_certificates(context)
        try:
            if self.ssl_ciphers:
                context.set_ciphers(self.ssl_ciphers)
        except ssl.SSLError:
            raise ConfigError(f"--ssl-ciphers selects no cipher: {self.ssl_ciphers}") from None
        ciphers = ":".join(cipher["name"] for cipher in context.get_ciphers())
        settings = asdict(self) | {"ssl_keyfile": keyfile, "ssl_ciphers": ciphers}
        settings |= {"python": sys.executable, "ssl_converter": __name__}
        return {f"tsvllm_{name}": value for name, value in settings.items() if value}

    def _check_client_certificates(self, context: ssl.SSLContext) -> None:
        if self.ssl_cert_reqs not in list(ssl.VerifyMode):
            raise ConfigError("--ssl-cert-reqs is 0 (none), 1 (optional) or 2 (required)")
        if self.ssl_cert_reqs == ssl.CERT_REQUIRED and not self.ssl_ca_certs:
            raise ConfigError("--ssl-cert-reqs 2 needs --ssl-ca-certs, or no client could connect")
        try:
            if self.ssl_ca_certs:
                context.load_verify_locations(self.ssl_ca_certs)
        except OSError as error:
            raise ConfigError(f"{self.ssl_ca_certs} holds no CA certificate: {error}") from None


def to_pkcs12(certfile: str, keyfile: str, password: str) -> bytes:
    """The certificate, its chain and its key, in the one form that Java reads for every key."""
    from cryptography import exceptions, x509  # these would slow every command
    from cryptography.hazmat.primitives.serialization import (
        BestAvailableEncryption,
        load_pem_private_key,
        pkcs12,
    )

    try:
        own, *chain = x509.load_pem_x509_certificates(Path(certfile).read_bytes())
        key: Any = load_pem_private_key(Path(keyfile).read_bytes(), password=None)
        if key.public_key() != own.public_key():
            raise ValueError("the key belongs to another certificate")
        encryption = BestAvailableEncryption(password.encode())
        return pkcs12.serialize_key_and_certificates(b"server", key, own, chain, encryption)
    except (OSError, ValueError, TypeError, exceptions.UnsupportedAlgorithm) as error:
        problem = f"{keyfile} and {certfile} are not an unencrypted key and its certificate"
        raise ConfigError(f"{problem}: {error}") from None


if __name__ == "__main__":
    try:
        sys.stdout.buffer.write(to_pkcs12(*sys.argv[1:]))
    except ConfigError as error:
        sys.exit(str(error))
