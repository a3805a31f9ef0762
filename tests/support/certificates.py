"""Keys and certificates, made by openssl."""

import ssl
import subprocess


def make_certificate(folder, name, *extensions, authority=None):
    """NAME.pem and NAME.key, with that common name. `authority` is the path of the signer's .pem, beside its key."""
    request = f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name}".split()
    if authority:
        request += ["-CA", authority, "-CAkey", authority.with_suffix(".key")]
        extensions += ("basicConstraints=critical,CA:FALSE",)
    for extension in extensions:
        request += ["-addext", extension]
    certificate, key = folder / f"{name}.pem", folder / f"{name}.key"
    subprocess.run([*request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    return certificate, key


class Certificates:
    """A CA, and signed by it a certificate for 127.0.0.1 and one with the common name `client`."""

    def __init__(self, folder):
        self.ca, _ = make_certificate(folder, "ca", "keyUsage=critical,keyCertSign")
        self.server_certificate, self.server_key = make_certificate(
            folder, "server", "extendedKeyUsage=serverAuth", "subjectAltName=IP:127.0.0.1", authority=self.ca
        )
        self.client_certificate, self.client_key = make_certificate(
            folder, "client", "extendedKeyUsage=clientAuth", authority=self.ca
        )

    def server_context(self, require_client=True):
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=self.ca)
        context.load_cert_chain(self.server_certificate, self.server_key)
        context.verify_mode = ssl.CERT_REQUIRED if require_client else ssl.CERT_OPTIONAL
        return context
