"""The connector settings that the differential test compares, by name.

The name is also the topic prefix, and a dot-separated part of every topic that the connector writes. `REGISTRY_URL`
stands for the mock registry.
"""

from harness.debezium import build_avro_settings

type Settings = dict[str, str]

REGISTRY_URL = "http://registry.invalid"
STRING_CONVERTER = "org.apache.kafka.connect.storage.StringConverter"
SCHEMALESS = {"key.converter.schemas.enable": "false", "value.converter.schemas.enable": "false"}
AVRO = build_avro_settings(REGISTRY_URL)
TRANSFORM_CLASSES = {
    "unwrap": "io.debezium.transforms.ExtractNewRecordState",
    "logical": "io.debezium.transforms.ByLogicalTableRouter",
    "outbox": "io.debezium.transforms.outbox.EventRouter",
    "decode": "io.debezium.connector.postgresql.transforms.DecodeLogicalDecodingMessageContent",
    "route": "org.apache.kafka.connect.transforms.RegexRouter",
    "key": "org.apache.kafka.connect.transforms.ExtractField$Key",
    "value": "org.apache.kafka.connect.transforms.ExtractField$Value",
    "value_to_key": "org.apache.kafka.connect.transforms.ValueToKey",
    "replace": "org.apache.kafka.connect.transforms.ReplaceField$Value",
    "replace_key": "org.apache.kafka.connect.transforms.ReplaceField$Key",
}


def select_tables(patterns: str, message_prefixes: str = "none") -> Settings:
    return {"table.include.list": patterns, "message.prefix.include.list": message_prefixes}


def chain_transforms(**transforms: Settings) -> Settings:
    """Each keyword is a key of `TRANSFORM_CLASSES`, with that transform's options."""
    settings = {"transforms": ",".join(transforms)}
    for name, options in transforms.items():
        options = {"type": TRANSFORM_CLASSES[name], **options}
        settings |= {f"transforms.{name}.{option}": value for option, value in options.items()}
    return settings


def set_apicurio_options(options: Settings) -> Settings:
    sides = ("key", "value")
    return {f"{side}.converter.apicurio.registry.{name}": value for side in sides for name, value in options.items()}


def route_outbox(name: str, options: Settings) -> Settings:
    return {"route.topic.replacement": f"{name}.${{routedByValue}}", **options}


TYPES, TIMES = select_tables(r"types\..*"), select_tables(r"types\.(times|limits|arrays|defaults|keys)")
SHOP, SHARDS, OUTBOX = select_tables(r"shop\..*"), select_tables(r"shards\..*"), select_tables(r"outbox\.events")
ORDERS, UNUSUAL = select_tables(r"shop\.orders"), select_tables(r"unusual\..*")

TYPE_CONNECTORS = {
    "default_modes": TYPES,
    "text_modes": TYPES
    | {
        "decimal.handling.mode": "string",
        "time.precision.mode": "isostring",
        "interval.handling.mode": "string",
        "binary.handling.mode": "hex",
        "include.unknown.datatypes": "true",
    },
    "connect_modes": TYPES
    | {
        "decimal.handling.mode": "double",
        "time.precision.mode": "connect",
        "binary.handling.mode": "base64",
        "hstore.handling.mode": "map",
    },
    "number_modes": TYPES
    | SCHEMALESS
    | {
        "key.converter.decimal.format": "NUMERIC",
        "value.converter.decimal.format": "NUMERIC",
        "time.precision.mode": "adaptive_time_microseconds",
        "binary.handling.mode": "base64-url-safe",
        "money.fraction.digits": "4",
    },
    **{mode: TIMES | {"time.precision.mode": mode} for mode in ("microseconds", "nanoseconds", "structured")},
}

AVRO_CONNECTORS = {
    "avro_headers": TYPES | AVRO,
    "avro_confluent": TYPES
    | build_avro_settings(REGISTRY_URL, as_confluent=True)
    | {"time.precision.mode": "connect", "hstore.handling.mode": "map", "decimal.handling.mode": "string"},
    "avro_long_prefix": SHOP
    | AVRO
    | set_apicurio_options({"headers.enabled": "false"})
    | {"provide.transaction.metadata": "true"},
    "avro_flat": SHOP
    | AVRO
    | set_apicurio_options({"use-id": "contentId"})
    | chain_transforms(unwrap={"delete.tombstone.handling.mode": "rewrite", "add.fields": "op"}, key={"field": "id"}),
    "avro_names": UNUSUAL | AVRO | {"schema.name.adjustment.mode": "avro", "field.name.adjustment.mode": "avro"},
}

DELETE_MODES = ("drop", "tombstone", "rewrite", "rewrite-with-tombstone", "delete-to-tombstone")
RECORD_CONNECTORS = {
    "envelope": select_tables(r"shop\..*,unusual\..*") | SCHEMALESS,
    "unicode_names": UNUSUAL
    | {"schema.name.adjustment.mode": "avro_unicode", "field.name.adjustment.mode": "avro_unicode"},
    **{
        f"unwrap_{mode.replace('-', '_')}": ORDERS
        | SCHEMALESS
        | chain_transforms(unwrap={"delete.tombstone.handling.mode": mode})
        for mode in DELETE_MODES
    },
    "added_fields": SHOP
    | chain_transforms(
        unwrap={
            "delete.tombstone.handling.mode": "rewrite-with-tombstone",
            "add.fields": "op,table:origin,source.schema,lsn,source.ts_ms",
            "add.headers": "op,db",
            "add.headers.prefix": "cdc_",
        }
    ),
    "replaced_fields": ORDERS
    | {"extended.headers.enabled": "false"}
    | chain_transforms(
        unwrap={}, replace={"exclude": "note", "renames": "total:amount"}, replace_key={"renames": "id:order_id"}
    ),
    "bare_fields": SHOP
    | {"key.converter": STRING_CONVERTER}
    | chain_transforms(key={"field": "id"}, value={"field": "after"}),
    "string_keys": SHOP | SCHEMALESS | {"key.converter": STRING_CONVERTER},
    "predicate": select_tables("shop.orders,shop.customers")
    | SCHEMALESS
    | chain_transforms(unwrap={"predicate": "is_order"})
    | {
        "predicates": "is_order",
        "predicates.is_order.type": "org.apache.kafka.connect.transforms.predicates.TopicNameMatches",
        "predicates.is_order.pattern": r".*\.orders",
    },
}

ROUTING_CONNECTORS = {
    "regex_router": select_tables(r"shop\.orders,shards\..*")
    | chain_transforms(route={"regex": r"(\w+)\.\w+\.([a-z]+)(_\d)?", "replacement": "cdc.$1.$2"}),
    "logical_router": SHARDS | chain_transforms(logical={"topic.regex": r"(.*)_\d", "topic.replacement": "$1s"}),
    "key_columns": SHOP | {"message.key.columns": "shop.customers:name,id"},
    "skipped_operations": select_tables(r"shop\..*,unusual\.emptied")
    | SCHEMALESS
    | {"skipped.operations": "u", "tombstones.on.delete": "false"},
    "unchanged_updates": select_tables(r"shop\.customers")
    | SCHEMALESS
    | {"column.exclude.list": r"shop\.customers\.visits", "skip.messages.without.change": "true"},
    "masks": SHOP
    | {
        "column.mask.hash.v2.SHA-256.with.salt.pepper": "shop.customers.email",
        "column.mask.hash.MD5.with.salt.pepper": "shop.orders.note",
        "column.mask.with.3.chars": "shop.customers.phone",
        "column.truncate.to.2.chars": "shop.customers.name",
    },
    "metadata": SHOP | {"provide.transaction.metadata": "true", "heartbeat.interval.ms": "500"},
    "messages": select_tables(r"shards\.item_1", message_prefixes="audit"),
}

OUTBOX_CONNECTORS = {
    "outbox_default": OUTBOX | chain_transforms(outbox=route_outbox("outbox_default", {})),
    "outbox_expanded": OUTBOX
    | {"key.converter": STRING_CONVERTER}
    | chain_transforms(
        outbox=route_outbox(
            "outbox_expanded",
            {
                "table.expand.json.payload": "true",
                "table.fields.additional.placement": "type:header:eventType,body:envelope:text",
            },
        )
    ),
    "outbox_text": OUTBOX
    | {"key.converter": STRING_CONVERTER, "value.converter": STRING_CONVERTER}
    | chain_transforms(
        outbox=route_outbox(
            "outbox_text",
            {
                "table.field.event.payload": "body",
                "table.field.event.timestamp": "created",
                "table.fields.additional.placement": "shard:partition",
                "route.tombstone.on.empty.payload": "true",
            },
        )
    ),
    "outbox_binary": OUTBOX
    | {"value.converter": "io.debezium.converters.BinaryDataConverter"}
    | chain_transforms(
        outbox=route_outbox("outbox_binary", {"table.field.event.payload": "blob", "route.by.field": "type"})
    ),
    "outbox_messages": select_tables("none", message_prefixes="outbox")
    | SCHEMALESS
    | chain_transforms(decode={}, outbox=route_outbox("outbox_messages", {"table.expand.json.payload": "true"})),
}

CONNECTORS = TYPE_CONNECTORS | AVRO_CONNECTORS | RECORD_CONNECTORS | ROUTING_CONNECTORS | OUTBOX_CONNECTORS
CONNECTORS["deliberate"] = select_tables(r"deliberate\..*") | SCHEMALESS
