"""pgsluice works with TLS and authentication, with only the privileges that `plan` lists, and with rotated secrets."""

import base64
import json
import ssl

import pytest

from harness.consistency import assert_topics_match_tables
from harness.database import Database
from harness.json_server import serve_json
from harness.pipeline import Pipeline
from harness.registry import MockRegistry
from harness.secured import SecuredKafka, TlsIdentity, create_secured_postgres

SECRET = "hunter2"


def assert_single_error(pipeline, code, *identifiers):
    """Asserts that `run` prints only the error `code` and its mend, which contain `identifiers` and no secret."""
    stderr = pipeline.assert_command_fails("run", code, *identifiers)
    assert [line.split(":")[0].strip() for line in stderr.splitlines()] == [f"error[{code}]", "mend"], stderr
    assert SECRET not in stderr


@pytest.fixture
def identities(tmp_path):
    return [TlsIdentity(tmp_path, name) for name in ("server", "app", "stranger")]


def test_postgres_and_kafka_work_with_minimal_privileges_and_rotated_passwords(identities, tmp_path):
    server, client, untrusted = identities
    with (
        create_secured_postgres(server, client) as postgres,
        SecuredKafka(server, client, "app", f"{SECRET}-plain") as kafka,
        Database(postgres.url) as db,
        Pipeline(db, kafka.address) as pipeline,
    ):
        db.execute_sql("""
            CREATE ROLE app LOGIN;
            CREATE TABLE item (id int PRIMARY KEY, label text);
            INSERT INTO item SELECT generate_series(1, 100);
            CREATE PUBLICATION pub FOR TABLE item
        """)
        pipeline.write_config('[tables."public.item"]')
        access = json.loads(pipeline.run_command("plan", "--json", "--role", "app").stdout)["access"]
        db.run_psql("\n".join(access["run"]))

        def rotate_password(password):
            db.execute_sql(f"ALTER ROLE app PASSWORD '{password}'")
            kafka.set_scram_password(password)
            for name in ("postgres", "kafka"):
                (tmp_path / name).write_text(f"{password}\n")

        def configure_connection(brokers, properties, trusted=server):
            pipeline.flags["--brokers"] = brokers
            pipeline.flags["--postgres"] = (
                f"{db.url}?user=app&sslmode=verify-full&channel_binding=require"
                f"&sslrootcert={server.certificate}&sslcert={client.certificate}&sslkey={client.key}"
            )
            lines = [
                f'"{name}" = "{value}"'
                for name, value in {**properties, "ssl.ca.location": trusted.certificate}.items()
            ]
            pipeline.write_config(
                f'postgres.password_file = "{tmp_path}/postgres"\n'
                f'[kafka.property_files]\n"sasl.password" = "{tmp_path}/kafka"\n'
                "[kafka.properties]\n" + "\n".join(lines)
            )

        def build_mtls_properties(identity):
            files = {"ssl.certificate.location": identity.certificate, "ssl.key.location": identity.key}
            return {"security.protocol": "SSL", **files}

        scram = {"security.protocol": "SASL_SSL", "sasl.mechanism": "SCRAM-SHA-512", "sasl.username": "app"}
        rotate_password(f"{SECRET}-first")
        configure_connection(kafka.mtls_address, build_mtls_properties(client), trusted=untrusted)
        assert_single_error(pipeline, "kafka_unavailable", "certificate verify failed", "ssl.ca.location")
        configure_connection(kafka.mtls_address, build_mtls_properties(untrusted))
        assert_single_error(pipeline, "kafka_auth_failed", "certificate", "ssl.certificate.location")
        configure_connection(kafka.sasl_address, {**scram, "sasl.mechanism": "PLAIN"})
        assert_single_error(pipeline, "kafka_auth_failed", "Authentication failed", "sasl.password")
        configure_connection(kafka.sasl_address, scram)
        (tmp_path / "postgres").write_text(f"{SECRET}-wrong")
        assert_single_error(pipeline, "postgres_auth_failed", "password authentication failed")

        rotate_password(f"{SECRET}-first")
        pipeline.start_process()
        pipeline.wait_for_log_event(code="kafka_permission_denied")
        kafka.grant_acls(access["kafka"])
        pipeline.wait_for_log_event("streaming_started")
        pipeline.wait_until_caught_up()

        # A new column needs a new schema, for which the embedded registry opens a new connection.
        rotate_password(f"{SECRET}-second")
        db.execute_sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'app'")
        db.execute_sql("ALTER TABLE item ADD note text; UPDATE item SET note = 'rotated'")
        pipeline.wait_until_caught_up()
        assert_topics_match_tables(pipeline)

        # The same, with the password in the config file.
        rotate_password(f"{SECRET}-third")
        config = pipeline.work_directory / "pgsluice.toml"
        from_file = f'[kafka.property_files]\n"sasl.password" = "{tmp_path}/kafka"\n'
        inline = f'{config.read_text().replace(from_file, "")}\n"sasl.password" = "{SECRET}-third"'
        (tmp_path / "kafka").unlink()
        config.write_text(inline)
        db.execute_sql("ALTER TABLE item ADD more text; UPDATE item SET more = 'inline'")
        pipeline.wait_until_caught_up()
        assert_topics_match_tables(pipeline)
        pipeline.terminate_process()

        rotate_password(f"{SECRET}-third")
        configure_connection(kafka.mtls_address, build_mtls_properties(client))
        pipeline.start_process()
        db.execute_sql("TRUNCATE item; INSERT INTO item VALUES (1)")
        pipeline.run_command("resync", "item", "--purge")
        pipeline.wait_until_caught_up()
        assert_topics_match_tables(pipeline)

        (tmp_path / "kafka").write_text(f"{SECRET}-plain")
        configure_connection(kafka.sasl_address, {**scram, "sasl.mechanism": "PLAIN"})
        pipeline.terminate_process()
        pipeline.start_process()
        db.execute_sql("INSERT INTO item VALUES (2, 'by PLAIN')")
        pipeline.run_command("verify")
        pipeline.run_command("status", "--check")
        assert "by PLAIN" in pipeline.run_command("tail").stdout
        pipeline.terminate_process()
        pipeline.run_command("teardown", "--topics", "--yes")
        assert pipeline.topics.list_partitions() == []
        assert SECRET not in pipeline.read_log()


def test_a_registry_works_with_tls_and_a_rotated_password(db, item_table, pipeline, identities, tmp_path):
    server, _, untrusted = identities
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(server.pem_bundle_path)
    registry, password_path, password = MockRegistry(), tmp_path / "password", f"{SECRET}-first"

    def is_authorized(header):
        return header == "Basic " + base64.b64encode(f"app:{password}".encode()).decode()

    def configure_registry(trusted):
        pipeline.write_config(
            f'[registry]\nusername = "app"\npassword_file = "{password_path}"\nca_file = "{trusted.certificate}"'
        )

    with (
        serve_json(registry.handle_request, tls, is_authorized) as url,
        serve_json(registry.handle_request) as open_url,
    ):
        pipeline.flags["--registry"] = url
        password_path.write_text(f"{SECRET}-wrong")
        configure_registry(untrusted)
        assert_single_error(pipeline, "registry_unavailable", "certificate verify failed", "ca_file")
        configure_registry(server)
        assert_single_error(pipeline, "registry_auth_failed", "401", "credentials")
        password_path.write_text(password)
        pipeline.start_process()
        pipeline.wait_until_caught_up()

        password = f"{SECRET}-second"
        db.execute_sql("ALTER TABLE item ADD note text; UPDATE item SET note = 'rotated'")
        pipeline.wait_until_blocked("registry_auth_failed", "401")
        password_path.write_text(password)
        pipeline.wait_until_caught_up()
        pipeline.flags["--registry"] = open_url
        assert_topics_match_tables(pipeline)
        assert SECRET not in pipeline.read_log()
