"""Measures a load and a restart with tokens that expire, against the same without authentication."""

import json
from contextlib import ExitStack
from dataclasses import replace

from harness.database import Database
from harness.json_server import serve_requests
from harness.kafka import BENCHMARK_JVM
from harness.pipeline import Pipeline
from harness.secured import TlsIdentity
from harness.tokens.aws import IDENTITY_TOKEN, REGION, ROLE_ARN, MockAws
from harness.tokens.broker import TokenKafka
from harness.tokens.gateway import TokenGateway
from harness.tokens.issuer import CLIENT_ID, CLIENT_SECRET, SCOPE, MockIssuer

from .jobs import fill_orders
from .scenario import Scenario, StepRecorder

IAM_AUTH = {"type": "aws_iam", "region": REGION}
OAUTH = {"type": "oauth", "client_id": CLIENT_ID, "client_secret": CLIENT_SECRET, "scope": SCOPE}
CONFLUENT_IDS = {"logical_cluster": "lkc-1", "identity_pool_id": "pool-1"}


def format_auth(section: str, auth: dict[str, str]) -> str:
    return "".join(f"{section}.auth.{key} = {json.dumps(value)}\n" for key, value in auth.items())


def run_token_steps(db: Database, recorder: StepRecorder, _row_count: int) -> None:
    """The broker is a new one, so the first load only warms it up. With tokens, its sessions last three seconds."""
    work_directory, issuer = recorder.pipeline.work_directory, MockIssuer()
    identity, token_path = TlsIdentity(work_directory, "server"), work_directory / "identity"
    token_path.write_text(IDENTITY_TOKEN)
    db.execute_sql("CREATE PUBLICATION pub FOR TABLE orders")
    with ExitStack() as stack:
        token_url = stack.enter_context(serve_requests(issuer.handle_request))
        aws_url = stack.enter_context(serve_requests(MockAws().handle_request))
        kafka = stack.enter_context(TokenKafka(identity, issuer, f"{aws_url}/msk", work_directory, BENCHMARK_JVM))
        # Checking a token's signature would measure the mock.
        gateway = stack.enter_context(TokenGateway(db.server_url, identity, lambda *_: True))
        setups = {
            "warm-up": (kafka.address, ""),
            "plaintext": (kafka.address, ""),
            "OAuth": (kafka.oauth_address, format_auth("kafka", OAUTH | CONFLUENT_IDS | {"token_url": token_url})),
            "IAM": (kafka.iam_address, format_auth("kafka", IAM_AUTH)),
        }
        for index, (label, (brokers, config)) in enumerate(setups.items()):
            with Pipeline(db, kafka.address, f"{recorder.pipeline.name}_{index}") as pipeline:
                pipeline.flags["--brokers"] = brokers
                pipeline.env |= {
                    "SSL_CERT_FILE": str(identity.certificate),
                    "AWS_ENDPOINT_URL": aws_url,
                    "AWS_ROLE_ARN": ROLE_ARN,
                    "AWS_WEB_IDENTITY_TOKEN_FILE": str(token_path),
                }
                pipeline.write_config(config)
                own_recorder = replace(recorder, pipeline=pipeline) if index else StepRecorder(pipeline)
                with own_recorder.measure_catch_up(f"first load, {label}"):
                    pipeline.start_process()
                pipeline.terminate_process()
                if label == "IAM":
                    # Only the restart goes through the gateway, which would limit a load's rate.
                    pipeline.flags["--postgres"] = gateway.build_url(db.name)
                    pipeline.write_config(config + format_auth("postgres", IAM_AUTH))
                with own_recorder.measure_catch_up(f"restart, {label}"):
                    pipeline.start_process()


TOKEN_SCENARIOS = {"tokens": Scenario("Rows loaded with tokens", 200_000, run_token_steps, fill_orders)}
