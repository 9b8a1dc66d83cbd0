"""Creates certificate authorities, certificates and SSL contexts for the TLS tests."""

import ssl

import trustme


class CertificateAuthority:
    """A certificate authority that writes its PEM files to `directory`."""

    def __init__(self, directory):
        directory.mkdir(parents=True)
        self._directory = directory
        self._authority = trustme.CA(key_type=trustme.KeyType.RSA)
        self.ca_path = directory / "ca.pem"
        self._authority.cert_pem.write_to_path(self.ca_path)

    def issue_certificate(self, common_name, host="127.0.0.1", **options):
        """Issue a certificate for `host`, and return the paths as a `tls` settings table."""
        certificate = self._authority.issue_cert(
            host, common_name=common_name, key_type=trustme.KeyType.RSA, **options
        )
        certificate_path = self._directory / f"{common_name}.crt"
        key_path = self._directory / f"{common_name}.key"
        certificate.cert_chain_pems[0].write_to_path(certificate_path)
        certificate.private_key_pem.write_to_path(key_path)
        return {"certificate": certificate_path, "key": key_path, "ca": self.ca_path}


def create_ssl_context(tls_files, protocol=ssl.PROTOCOL_TLS_CLIENT):
    """Return an SSL context that trusts the CA in `tls_files`, and presents its certificate."""
    ssl_context = ssl.SSLContext(protocol)
    ssl_context.load_verify_locations(tls_files["ca"])
    if "certificate" in tls_files:
        ssl_context.load_cert_chain(tls_files["certificate"], tls_files["key"])
    return ssl_context
