"""Jobs that run each transform of a Debezium connector on Debezium, and on the config that `import` derives from it."""

from differential.connectors import Settings, chain_transforms

from .jobs import Job, build_batch_loop

SYSTEMS = ("pgsluice", "debezium-json")
# Unlike `orders`, it has a UUID key, nulls, nested JSON, and text that needs escapes or is not ASCII.
EVENTS = """
    CREATE TABLE event (
        id uuid PRIMARY KEY, aggregatetype text NOT NULL, aggregateid text NOT NULL, type text NOT NULL,
        payload jsonb, author text, remark text, amount numeric(14,4), created timestamp
    )
"""
PAYLOAD = """jsonb_build_object(
    'number', g, 'city', (ARRAY['Zürich', '東京', 'São Paulo'])[1 + g % 3], 'is_urgent', g % 7 = 0,
    'lines', jsonb_build_array(jsonb_build_object('code', left(md5(g::text), 6), 'price', g % 900 + 0.25)))"""
AGGREGATE_TYPE = "(ARRAY['claim', 'payment', 'policy', 'member'])[1 + g % 4]"
ADD_EVENTS = build_batch_loop(rf"""
    INSERT INTO event
    SELECT md5(g::text)::uuid, {AGGREGATE_TYPE}, 'A-' || g % 9973, 'created', {PAYLOAD}, 'Zoë ' || g % 811,
           CASE WHEN g % 3 > 0 THEN E'said "no"\n\tC:\\' || md5('remark' || g) END, g / 16.0,
           timestamp '2024-01-01' + g * interval '0.37 s'
    FROM generate_series(low, high) g""")
EMIT_MESSAGES = build_batch_loop(f"""
    PERFORM pg_logical_emit_message(true, 'outbox', jsonb_build_object(
        'id', md5(g::text), 'aggregatetype', {AGGREGATE_TYPE}, 'aggregateid', 'A-' || g % 9973, 'type', 'created',
        'payload', {PAYLOAD})::text)
    FROM generate_series(low, high) g""")

OUTBOX = {"route.topic.replacement": "{prefix}.${routedByValue}"}
EXPANDED_OUTBOX = OUTBOX | {"table.expand.json.payload": "true"}
ROW_CONNECTORS: dict[str, Settings] = {
    "No transform": {},
    "ExtractNewRecordState": chain_transforms(unwrap={"add.fields": "op,table,lsn", "add.headers": "op,db"}),
    "ExtractField": chain_transforms(key={"field": "id"}, value={"field": "after"}),
    "ReplaceField": chain_transforms(unwrap={}, replace={"exclude": "remark", "renames": "amount:total"}),
    "ValueToKey": chain_transforms(unwrap={}, value_to_key={"fields": "aggregateid"}),
    "RegexRouter": chain_transforms(route={"regex": r"(\w+)\.public\.(\w+)", "replacement": "$1.routed_$2"}),
    "ByLogicalTableRouter": chain_transforms(
        logical={"topic.regex": r"(\w+)\.public\..*", "topic.replacement": "$1.all"}
    ),
    "Column masks": {
        "column.mask.hash.v2.SHA-256.with.salt.pepper": "public.event.author",
        "column.truncate.to.8.chars": "public.event.remark",
    },
    "EventRouter": chain_transforms(outbox=OUTBOX),
    "EventRouter, expanded JSON": chain_transforms(outbox=EXPANDED_OUTBOX),
}
MESSAGE_CONNECTORS = {"DecodeLogicalDecodingMessageContent": chain_transforms(decode={}, outbox=EXPANDED_OUTBOX)}

TRANSFORM_JOBS = {
    "row-transforms": Job(
        "Transforms of rows", 200_000, EVENTS, ADD_EVENTS, systems=SYSTEMS, connectors=ROW_CONNECTORS
    ),
    "message-transforms": Job(
        "Transforms of messages", 200_000, EVENTS, EMIT_MESSAGES, systems=SYSTEMS, connectors=MESSAGE_CONNECTORS
    ),
}
