-- Partition trees are restructured: a root gains a parent, a table becomes a partition or a tree, and leaves have their
-- own replica identities.
-- min: 14
-- config: tables."*.*".archive = false
CREATE FUNCTION noise() RETURNS text LANGUAGE sql AS $$SELECT string_agg(md5(g::text), '') FROM generate_series(1, 300) g$$;
SELECT format('CREATE TABLE %I (k int, id int, n int, body text, PRIMARY KEY (k, id)) PARTITION BY LIST (k);
               CREATE TABLE %1$s_1 PARTITION OF %1$I FOR VALUES IN (1);
               CREATE TABLE %1$s_2 PARTITION OF %1$I FOR VALUES IN (2);
               INSERT INTO %1$I VALUES (1, 1, 0, noise()), (1, 2, 0, NULL), (2, 1, 0, noise()), (2, 2, 0, NULL)', name)
FROM unnest('{adopted, shedding, mixed, widened, clustered}'::text[]) name \gexec
ALTER TABLE mixed_1 REPLICA IDENTITY FULL;
CREATE TABLE flat (LIKE mixed INCLUDING ALL);
INSERT INTO flat TABLE mixed;
CREATE TABLE keyless (k int, v text) PARTITION BY LIST (k);
CREATE TABLE keyless_1 PARTITION OF keyless FOR VALUES IN (1);
CREATE TABLE keyless_2 (v text, k int);
CREATE TABLE keyless_3 PARTITION OF keyless FOR VALUES IN (3);
ALTER TABLE keyless ATTACH PARTITION keyless_2 FOR VALUES IN (2);
ALTER TABLE keyless_1 REPLICA IDENTITY FULL; ALTER TABLE keyless_2 REPLICA IDENTITY FULL; ALTER TABLE keyless_3 REPLICA IDENTITY FULL;
INSERT INTO keyless VALUES (1, 'twin'), (1, 'twin'), (2, noise()), (3, 'truncated');
CREATE PUBLICATION pub FOR ALL TABLES WITH (publish_via_partition_root = true);
-- changes
UPDATE keyless SET k = 3 - k WHERE k < 3;
TRUNCATE keyless_3;
DELETE FROM keyless WHERE k = 1;

UPDATE adopted SET n = 1;
CREATE TABLE parent (LIKE adopted INCLUDING ALL) PARTITION BY RANGE (k);
ALTER TABLE parent ATTACH PARTITION adopted FOR VALUES FROM (0) TO (10);
DELETE FROM adopted WHERE id = 2;

UPDATE shedding SET n = 1;
ALTER TABLE shedding DETACH PARTITION shedding_1 CONCURRENTLY;
UPDATE shedding_1 SET n = 2;

UPDATE mixed SET n = 1;
UPDATE mixed SET id = id + 10;
DELETE FROM mixed WHERE id = 12;

ALTER TABLE widened ADD extra int DEFAULT 7;
ALTER TABLE widened RENAME n TO m;
UPDATE widened SET m = 1 WHERE k = 1;

CLUSTER clustered_1 USING clustered_1_pkey;
TRUNCATE clustered;
INSERT INTO clustered VALUES (1, 3);

BEGIN;
ALTER TABLE flat RENAME TO flat_old;
CREATE TABLE flat (LIKE flat_old INCLUDING ALL) PARTITION BY RANGE (k);
ALTER TABLE flat ATTACH PARTITION flat_old DEFAULT;
COMMIT;
UPDATE flat SET n = 1;
