"""The --ssl-* options. OpenSSL checks them here, as for `vllm serve`; the plugin applies them."""

import ssl
from dataclasses import asdict, dataclass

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
        try:
            context.load_cert_chain(self.ssl_certfile, keyfile, password="")
        except OSError as error:
            problem = f"{keyfile} and {self.ssl_certfile} are not an unencrypted key"
            raise ConfigError(f"{problem} and its certificate: {error}") from None
        self._check_client_certificates(context)
        try:
            if self.ssl_ciphers:
                context.set_ciphers(self.ssl_ciphers)
        except ssl.SSLError:
            raise ConfigError(f"--ssl-ciphers selects no cipher: {self.ssl_ciphers}") from None
        ciphers = ":".join(cipher["name"] for cipher in context.get_ciphers())
        settings = asdict(self) | {"ssl_keyfile": keyfile, "ssl_ciphers": ciphers}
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
