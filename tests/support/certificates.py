"""Makes keys and certificates with the `openssl` command."""

import subprocess

KEY_KINDS = {
    "rsa": "genpkey -algorithm RSA",
    "bare rsa": "genrsa -traditional",
    "ec": "genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256",
    "bare ec": "ecparam -genkey -name secp384r1",
    "ed25519": "genpkey -algorithm ED25519",
}


def make_certificate(folder, name, kind="ec"):
    """Returns the files of a certificate for loopback, which signs itself, and of its key."""
    certificate, key = folder / f"{name}.pem", folder / f"{name}.key"
    sign = f"req -x509 -subj /CN={name} -addext subjectAltName=IP:127.0.0.1,IP:::1,DNS:localhost"
    for words in (
        [*KEY_KINDS[kind].split(), "-out", key],
        [*sign.split(), "-key", key, "-out", certificate],
    ):
        subprocess.run(["openssl", *words], check=True, capture_output=True)
    return certificate, key
