"""Makes keys and certificates with the `openssl` command."""

import subprocess

KEY_KINDS = {
    "rsa": "genpkey -algorithm RSA",
    "bare rsa": "genrsa -traditional",
    "ec": "genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256",
    "bare ec": "ecparam -genkey -name secp384r1",
    "ed25519": "genpkey -algorithm ED25519",
}


def make_certificate(folder, name, kind="ec", issuer=None):
    """The files of a certificate for loopback, self-signed by default, and of its key."""
    certificate, key = folder / f"{name}.pem", folder / f"{name}.key"
    sign = f"req -x509 -subj /CN={name} -addext subjectAltName=IP:127.0.0.1,IP:::1,DNS:localhost"
    signed_by = ["-CA", issuer[0], "-CAkey", issuer[1]] if issuer else []
    for words in (
        [*KEY_KINDS[kind].split(), "-out", key],
        [*sign.split(), "-key", key, "-out", certificate, *signed_by],
    ):
        subprocess.run(["openssl", *words], check=True, capture_output=True)
    return certificate, key
