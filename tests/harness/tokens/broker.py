"""A broker with two OAUTHBEARER listeners, whose sessions last a few seconds."""

import json
from pathlib import Path

from .. import install
from ..kafka import Kafka
from ..process import reserve_port
from ..secured import TlsIdentity
from .issuer import AUDIENCE, ISSUER, MockIssuer

MAX_SESSION_MILLIS = 3000


class TokenKafka(Kafka):
    """Takes a JWT of `issuer` at `oauth_address`, and a token that `iam_url` accepts at `iam_address`."""

    def __init__(
        self,
        identity: TlsIdentity,
        issuer: MockIssuer,
        iam_url: str,
        work_directory: Path,
        jvm: tuple[str, ...] = install.QUICK_JVM,
    ) -> None:
        self.oauth_address, self.iam_address = (f"127.0.0.1:{reserve_port()}" for _ in range(2))
        keys_path = work_directory / "jwks.json"
        keys_path.write_text(json.dumps({"keys": [issuer.key.as_dict(private=False)]}))
        settings = {
            **identity.get_kafka_settings(),
            "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,OAUTH:SASL_SSL,IAM:SASL_SSL",
            "sasl.enabled.mechanisms": "OAUTHBEARER",
            "connections.max.reauth.ms": str(MAX_SESSION_MILLIS),
            "sasl.oauthbearer.jwks.endpoint.url": keys_path.as_uri(),
            "sasl.oauthbearer.expected.issuer": ISSUER,
            "sasl.oauthbearer.expected.audience": AUDIENCE,
            "sasl.oauthbearer.clock.skew.seconds": "0",
        }
        for listener, validator in (("oauth", "ConfluentValidator"), ("iam", "IamValidator")):
            prefix, package = f"listener.name.{listener}.oauthbearer.sasl", "org.apache.kafka.common.security"
            settings[f"{prefix}.jaas.config"] = f"{package}.oauthbearer.OAuthBearerLoginModule required;"
            settings[f"{prefix}.server.callback.handler.class"] = validator
        properties = (f"-Dorg.apache.kafka.sasl.oauthbearer.allowed.urls={keys_path.as_uri()}", f"-Diam.url={iam_url}")
        listeners = {"OAUTH": self.oauth_address, "IAM": self.iam_address}
        jvm, class_path = (*jvm, *properties), (install.install_token_validators(),)
        super().__init__(settings=settings, jvm=jvm, listeners=listeners, class_path=class_path)

    def count_tokens(self, outcome: str) -> int:
        """`outcome` is "accepted" or "rejected"."""
        return self.brokers[0].process.log_path.read_text().count(f"token {outcome}\n")
