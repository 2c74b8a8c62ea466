"""Servers that require TLS and authentication, with generated certificates."""

import subprocess
from pathlib import Path
from typing import Any

from confluent_kafka.admin import (
    AclBinding,
    AclOperation,
    AclPermissionType,
    AdminClient,
    ResourcePatternType,
    ResourceType,
    ScramCredentialInfo,
    ScramMechanism,
    UserScramCredentialUpsertion,
)

from .kafka import Kafka
from .postgres import Postgres
from .process import reserve_port


class TlsIdentity:
    """A private key and a self-signed certificate for `name` and 127.0.0.1."""

    def __init__(self, output_directory: Path, name: str) -> None:
        self.key, self.certificate, self.pem_bundle_path = (
            output_directory / f"{name}.{extension}" for extension in ("key", "crt", "pem")
        )
        request = ["openssl", "req", "-x509", "-nodes", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
        subject = ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
        files = ["-keyout", str(self.key), "-out", str(self.certificate)]
        subprocess.run([*request, *subject, *files], check=True, capture_output=True)
        self.pem_bundle_path.write_text(self.key.read_text() + self.certificate.read_text())

    def get_kafka_settings(self) -> dict[str, str]:
        """Returns the settings of a broker that presents this certificate."""
        return {"ssl.keystore.type": "PEM", "ssl.keystore.location": str(self.pem_bundle_path)}


def create_secured_postgres(server: TlsIdentity, client: TlsIdentity) -> Postgres:
    """Returns a server on which every role but `postgres` needs the certificate of `client` and a password."""
    postgres = Postgres(settings={"ssl": "on", "ssl_ca_file": "client.crt"})
    postgres.add_files({"server.key": server.key, "server.crt": server.certificate, "client.crt": client.certificate})
    rules = "host all postgres all trust\nhostssl all all all scram-sha-256 clientcert=verify-full\n"
    (postgres.data_directory / "pg_hba.conf").write_text(rules)
    return postgres


class SecuredKafka(Kafka):
    """Requires an ACL for every operation, except at `address`.

    Clients authenticate with a certificate at `mtls_address`, and with a password at `sasl_address`.
    """

    def __init__(self, server: TlsIdentity, client: TlsIdentity, user: str, plain_password: str) -> None:
        self.mtls_address, self.sasl_address = (f"127.0.0.1:{reserve_port()}" for _ in range(2))
        package = "org.apache.kafka.common.security"
        settings = {
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:ANONYMOUS",
            **server.get_kafka_settings(),
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": str(client.certificate),
            "ssl.principal.mapping.rules": "RULE:^CN=(.*)$/$1/",
            "listener.name.ssl.ssl.client.auth": "required",
            "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-512",
            "listener.name.sasl_ssl.plain.sasl.jaas.config": (
                f'{package}.plain.PlainLoginModule required user_{user}="{plain_password}";'
            ),
            "listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config": f"{package}.scram.ScramLoginModule required;",
        }
        super().__init__(settings=settings, listeners={"SSL": self.mtls_address, "SASL_SSL": self.sasl_address})
        self.user = user
        self._admin = AdminClient({"bootstrap.servers": self.address, "log_level": 0})

    def set_scram_password(self, password: str) -> None:
        credential_info = ScramCredentialInfo(ScramMechanism.SCRAM_SHA_512, 4096)
        upsertion = UserScramCredentialUpsertion(self.user, credential_info, password.encode())
        self._admin.alter_user_scram_credentials([upsertion])[self.user].result()

    def grant_acls(self, acls: list[dict[str, Any]]) -> None:
        """Creates `acls`, which have the format of `pgsluice plan --json`."""
        bindings = [
            AclBinding(
                ResourceType[acl["resource"].upper().replace(" ", "_")],
                acl["name"],
                ResourcePatternType["PREFIXED" if acl["prefixed"] else "LITERAL"],
                f"User:{self.user}",
                "*",
                AclOperation[operation.replace("Configs", "_Configs").upper()],
                AclPermissionType.ALLOW,
            )
            for acl in acls
            for operation in acl["operations"]
        ]
        for creation in self._admin.create_acls(bindings).values():
            creation.result()
