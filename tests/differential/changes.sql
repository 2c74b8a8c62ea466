-- Runs while the connectors stream, one transaction per statement. No value may depend on the time or on chance.
\o /dev/null

-- Streamed values take another path through Debezium than a snapshot's.
SELECT format(
    'INSERT INTO types.%1$I SELECT id + 100, %2$s FROM types.%1$I',
    table_name, string_agg(quote_ident(column_name), ', ' ORDER BY ordinal_position))
FROM information_schema.columns WHERE table_schema = 'types' AND table_name NOT LIKE '%keys' AND column_name <> 'id'
GROUP BY table_name ORDER BY table_name \gexec
DELETE FROM types.required WHERE id = 1;
DELETE FROM types.keys;
UPDATE types.moved_keys SET small = 2;

INSERT INTO shop.orders (customer, total) VALUES ('customer 1', 7.5);
UPDATE shop.orders SET total = total + 1 WHERE id <= 2;
UPDATE shop.orders SET id = 100 WHERE id = 3;
DELETE FROM shop.orders WHERE id = 4;
BEGIN;
INSERT INTO shop.customers VALUES (3, 'Cy', ' cy@example.com', '1', 0);
INSERT INTO shop.orders (customer) VALUES ('customer 3');
UPDATE shop.customers SET name = 'Anne' WHERE id = 1;
DELETE FROM shop.customers WHERE id = 2;
COMMIT;
UPDATE shop.customers SET visits = visits + 1 WHERE id = 1;
UPDATE shop.customers SET name = name WHERE id = 3;

INSERT INTO shards.item_2 VALUES (1, 'c'), (3, 'd');
UPDATE shards.item_1 SET label = 'e' WHERE id = 1;
DELETE FROM shards.item_2 WHERE id = 1;

INSERT INTO unusual.keyless VALUES ('b');
UPDATE unusual.keyless SET line = 'c' WHERE line = 'a';
DELETE FROM unusual.keyless WHERE line = 'b';
UPDATE unusual.indexed SET label = 'second';
DELETE FROM unusual.indexed;
INSERT INTO unusual."Order-Lines é" VALUES (2, 'b');
TRUNCATE unusual.emptied;

INSERT INTO outbox.events VALUES
    ('00000000-0000-0000-0000-000000000001', 'order', '1', 'created',
     '{"id": 1, "total": 1.5, "big": 9000000000, "lines": [{"sku": "a"}], "tags": [], "gift": null, "paid": true}',
     'first é', '\x00ff', '2024-02-29 01:02:03.456', 2),
    ('00000000-0000-0000-0000-000000000002', 'customer', '7', 'renamed', '{"name": "Ann"}', 'second', '\x01',
     '2024-03-01', 0),
    ('00000000-0000-0000-0000-000000000003', 'order', '1', 'deleted', NULL, NULL, NULL, '2024-03-02', 2);
UPDATE outbox.events SET type = 'ignored' WHERE aggregateid = '7';
DELETE FROM outbox.events;
SELECT FROM pg_logical_emit_message(true, 'audit', 'plain text');
SELECT FROM pg_logical_emit_message(
    true, 'outbox', '{"id": "4", "aggregatetype": "order", "aggregateid": "2", "type": "paid", "payload": {"id": 2}}');

INSERT INTO deliberate.notes VALUES (1, repeat('x', 3000), NULL);
UPDATE deliberate.notes SET status = 'read';
