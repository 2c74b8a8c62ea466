-- The tables and rows that exist before the connectors start. Each connector selects some of the schemas.
CREATE EXTENSION citext;
CREATE EXTENSION hstore;
CREATE EXTENSION ltree;
CREATE TYPE mood AS ENUM ('sad', 'happy');
ALTER TYPE mood ADD VALUE 'calm' BEFORE 'happy';
CREATE TYPE pair AS (x int, y text);
CREATE DOMAIN price AS numeric(8, 3);
CREATE DOMAIN code AS varchar(5);

-- types: each table has one row to insert again, a row of edge values, and a row of NULLs.
CREATE SCHEMA types;
CREATE TABLE types.scalars (
    id int PRIMARY KEY, flag bool, small int2, medium int4, large int8, object_id oid, single float4, double float8,
    fixed numeric(10, 2), whole numeric(30), free numeric, cash money, body text, short varchar(10), padded char(4),
    blob bytea, uid uuid, doc json, docb jsonb, markup xml, one_bit bit(1), bits bit(12), var_bits varbit(20),
    address inet, network cidr, mac macaddr, mac8 macaddr8, ints int4range, longs int8range, numbers numrange,
    days daterange, moments tsrange, instants tstzrange, words tsvector, feeling mood, cost price, tag code,
    folded citext, pairs hstore, branch ltree, composite pair, end_of_day time
);
INSERT INTO types.scalars VALUES
    (1, true, 1, 2, 3, 4, 1.5, 2.25, 12.30, 42, 12.3400, 12.34, 'text', 'short', 'ab', '\x01fffe',
     'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11', '{"a": [1,  2]}', '{"b": 1, "a": null}', '<a>b</a>', B'1',
     B'100000000011', B'1011', '10.0.0.1', '10.0.0.0/8', '08:00:2b:01:02:03', '08:00:2b:01:02:03:04:05', '[1,5)',
     '[1,5)', '[1.5,2.5]', '[2024-01-01,2024-02-01)', '[2024-01-01,2024-02-01)', '[2024-01-01,2024-02-01)',
     'a fat cat', 'calm', 1.5, 'abc', 'MiXed', 'a=>1, "b c"=>"d\"e"', 'a.b.c', (1, 'x y'), '24:00'),
    (2, false, -32768, -2147483648, -9223372036854775808, 4294967295, 1e7, 1e-4, -0.01,
     -123456789012345678901234567890, 0.00000001, -0.05, E'"q" \\ \n\t\x01 é 😀 </', '', '', '', gen_random_uuid(),
     '"x"', '[]', '', B'0', B'000000000000', B'', '::1', '::/0', NULL, NULL, 'empty', '(,)', NULL, NULL, NULL, NULL,
     '', 'sad', -99999.999, '', '', '', '', (NULL, NULL), NULL);
UPDATE types.scalars SET uid = '00000000-0000-0000-0000-000000000000' WHERE id = 2;
INSERT INTO types.scalars (id) VALUES (3);
INSERT INTO types.scalars (id, single, double, fixed, free) VALUES
    (4, 'NaN', 'Infinity', 'NaN', 'NaN'), (5, '-Infinity', '-0', 0, 1000), (6, 3.4e38, 123456789.123, 128, -1.28);

CREATE TABLE types.times (
    id int PRIMARY KEY, day date, clock time, clock3 time(3), clock0 time(0), zoned_clock timetz, moment timestamp,
    moment3 timestamp(3), instant timestamptz, instant3 timestamptz(3), instant0 timestamptz(0), span interval
);
INSERT INTO types.times VALUES
    (1, '2024-02-29', '13:14:15.123456', '13:14:15.12', '13:14:15', '13:14:15.5+02', '2024-02-29 13:14:15.123456',
     '2024-02-29 13:14:15.12', '2024-02-29 13:14:15.1+02', '2024-02-29 13:14:15+02', '2024-02-29 13:14:15+00',
     '1 year 2 months 3 days 04:05:06.7'),
    (2, '1969-12-31', '00:00', '23:59:59.999', '00:00', '00:30+05:30', '1969-12-31 23:59:59.999999',
     '1900-01-01', '1969-12-31 23:59:59.999999+00', '1970-01-01+00', '2200-12-31 23:59:59+00', '-1 day -00:00:01.5');
INSERT INTO types.times (id) VALUES (3);

CREATE TABLE types.limits (id int PRIMARY KEY, day date, moment timestamp, moment3 timestamp(3), instant timestamptz);
INSERT INTO types.limits VALUES
    (1, 'infinity', 'infinity', 'infinity', 'infinity'), (2, '-infinity', '-infinity', '-infinity', '-infinity'),
    (3, '9999-12-31', '9999-12-31 23:59:59', '0001-01-01', '0001-01-01+00'),
    (4, '0044-03-15 BC', '0044-03-15 BC', '12345-01-01', '12345-01-01+00');

CREATE TABLE types.arrays (
    id int PRIMARY KEY, flags bool[], smalls int2[], mediums int4[], larges int8[], singles float4[], doubles float8[],
    fixeds numeric(6, 2)[], frees numeric[], bodies text[], shorts varchar(5)[], blobs bytea[], uids uuid[],
    docs jsonb[], addresses inet[], ranges int4range[], days date[], clocks time[], moments timestamp[],
    instants timestamptz[], feelings mood[], spans interval[]
);
INSERT INTO types.arrays VALUES
    (1, '{t,NULL}', '{1,NULL}', '{1,2}', '{3}', '{1.5}', '{2.5,NULL}', '{1.5,NULL}', '{1.50}', '{a,"b c",NULL,""}',
     '{x}', '{"\\x01"}', '{a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11}', ARRAY['{"a": 1}'::jsonb], '{10.0.0.1}',
     '{"[1,3)"}', '{2024-02-29}', '{13:14:15.5}', '{"2024-02-29 13:14:15.5"}', '{"2024-02-29 13:14:15.5+00"}',
     '{sad,calm}', '{"1 day"}');
INSERT INTO types.arrays (id, flags, mediums, bodies, feelings) VALUES (2, '{}', '{}', '{}', '{}');
INSERT INTO types.arrays (id) VALUES (3);

CREATE TABLE types.shapes (id int PRIMARY KEY, dot point, frame box, segment lseg, route path, area polygon, ring circle, ray line);
INSERT INTO types.shapes VALUES
    (1, '(1,2.5)', '((0,0),(1,2))', '[(0,0),(1,2)]', '[(0,0),(1,2),(3,1)]', '((0,0),(1,2),(3,1))', '<(1,2),3>', '{1,-1,0.5}');
INSERT INTO types.shapes (id) VALUES (3);

-- A delete's `before` has a value for each NOT NULL column that the replica identity omits.
CREATE TABLE types.required (
    id bigserial PRIMARY KEY, flag bool NOT NULL, small int2 NOT NULL, double float8 NOT NULL,
    fixed numeric(10, 2) NOT NULL, free numeric NOT NULL, body text NOT NULL, blob bytea NOT NULL, uid uuid NOT NULL,
    docb jsonb NOT NULL, day date NOT NULL, clock time NOT NULL, moment timestamp NOT NULL,
    instant timestamptz NOT NULL, span interval NOT NULL, feeling mood NOT NULL, mediums int4[] NOT NULL,
    large int8 NOT NULL DEFAULT 7, short varchar(5) NOT NULL DEFAULT 'x'
);
INSERT INTO types.required VALUES
    (1, true, 1, 1, 1, 1, 'a', '\x01', 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11', '1', '2024-02-29', '01:02',
     '2024-02-29', '2024-02-29', '1 hour', 'happy', '{1}');

CREATE TABLE types.defaults (
    id serial PRIMARY KEY, flag bool DEFAULT true, small int2 DEFAULT -1, large int8 NOT NULL DEFAULT 9000000000,
    single float4 DEFAULT 0.1, double float8 DEFAULT 1e10, fixed numeric(10, 2) DEFAULT 1.5, free numeric DEFAULT 2,
    body text DEFAULT E'it''s \x1f é 😀', short varchar(5) NOT NULL DEFAULT lower('A'), absent text DEFAULT NULL::varchar,
    uid uuid DEFAULT md5('a')::uuid, docb jsonb DEFAULT '{"a": 1}', bits bit(4) DEFAULT B'1010',
    day date DEFAULT '2024-02-29', clock time DEFAULT '01:02:03', moment timestamp DEFAULT to_timestamp(5),
    instant timestamptz NOT NULL DEFAULT to_timestamp(5), instant3 timestamptz(3) DEFAULT '2024-02-29 01:02:03+00',
    span interval DEFAULT '1 day', feeling mood DEFAULT 'calm', blob bytea DEFAULT '\x01', mediums int4[] DEFAULT '{1}',
    cost price DEFAULT 1, counter int GENERATED BY DEFAULT AS IDENTITY
);
INSERT INTO types.defaults DEFAULT VALUES;

CREATE TABLE types.keys (
    uid uuid, day date, fixed numeric(6, 2), moment timestamp, body text, small int2,
    PRIMARY KEY (body, uid, day, fixed, moment, small)
);
INSERT INTO types.keys VALUES ('a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11', '2024-02-29', 1.5, '2024-02-29 01:02:03.5', 'é😀', 1);

CREATE TABLE types.moved_keys (body text, fixed numeric(6, 2), small int2, PRIMARY KEY (body, fixed, small));
INSERT INTO types.moved_keys VALUES ('é "😀"', 1.5, 1);

CREATE SCHEMA shop;
CREATE TABLE shop.orders (id serial PRIMARY KEY, customer text NOT NULL, total numeric(8, 2), note varchar(20));
INSERT INTO shop.orders (customer, total, note) SELECT 'customer ' || g % 3, g, 'note ' || g FROM generate_series(1, 6) g;
CREATE TABLE shop.customers (id int PRIMARY KEY, name text NOT NULL, email varchar(40), phone text, visits int);
ALTER TABLE shop.customers REPLICA IDENTITY FULL;
INSERT INTO shop.customers VALUES (1, 'Ann', 'ann@example.com', '555 0100', 1), (2, 'Bo', NULL, NULL, 2);

CREATE SCHEMA shards;
CREATE TABLE shards.item_1 (id int PRIMARY KEY, label text);
CREATE TABLE shards.item_2 (id int PRIMARY KEY, label text);
INSERT INTO shards.item_1 VALUES (1, 'a'), (2, 'b');

CREATE SCHEMA unusual;
CREATE TABLE unusual.keyless (line text);
CREATE TABLE unusual.indexed (code text NOT NULL UNIQUE, label text);
ALTER TABLE unusual.keyless REPLICA IDENTITY FULL;
ALTER TABLE unusual.indexed REPLICA IDENTITY FULL;
CREATE TABLE unusual."Order-Lines é" ("1st id" int PRIMARY KEY, "my_value-é" text);
CREATE TABLE unusual.emptied (id int PRIMARY KEY);
INSERT INTO unusual.keyless VALUES ('a');
INSERT INTO unusual.indexed VALUES ('a', 'first');
INSERT INTO unusual."Order-Lines é" VALUES (1, 'a');
INSERT INTO unusual.emptied VALUES (1);

CREATE SCHEMA outbox;
CREATE TABLE outbox.events (
    id uuid PRIMARY KEY, aggregatetype varchar(255) NOT NULL, aggregateid varchar(255) NOT NULL,
    type varchar(255) NOT NULL, payload jsonb, body text, blob bytea, created timestamp, shard int
);

-- The rows on which pgsluice differs from Debezium deliberately.
CREATE SCHEMA deliberate;
CREATE TABLE deliberate.notes (id int PRIMARY KEY, body text, status text DEFAULT 'new');
ALTER TABLE deliberate.notes ALTER body SET STORAGE EXTERNAL;

CREATE PUBLICATION dbz_publication FOR ALL TABLES;
