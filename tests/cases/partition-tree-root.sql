-- Partitions published through their root: several levels, other column orders, default and hash partitions, and tables that are attached and detached again.
-- min: 13
-- config: tables."*.*".archive = false
SELECT format('CREATE TABLE %I (k int, id int, memo text, PRIMARY KEY (k, id)) PARTITION BY LIST (k);
               CREATE TABLE %1$s_1 PARTITION OF %1$I FOR VALUES IN (1);
               INSERT INTO %1$I VALUES (1, 1, ''old''), (1, 2, ''old'')', name)
FROM unnest('{deep, visited, returned, brief, emptied, grafted, split}'::text[]) name \gexec
CREATE TABLE deep_2 (gone int, memo text, id int NOT NULL, k int NOT NULL) PARTITION BY HASH (id);
ALTER TABLE deep_2 DROP gone;
CREATE TABLE deep_2_0 PARTITION OF deep_2 FOR VALUES WITH (MODULUS 2, REMAINDER 0);
CREATE TABLE deep_2_1 PARTITION OF deep_2 FOR VALUES WITH (MODULUS 2, REMAINDER 1);
ALTER TABLE deep ATTACH PARTITION deep_2 FOR VALUES IN (2);
CREATE TABLE deep_rest PARTITION OF deep DEFAULT;
INSERT INTO deep SELECT k, id, 'old' FROM generate_series(2, 3) k, generate_series(3, 8) id;
UPDATE deep SET memo = (SELECT string_agg(md5(g::text), '') FROM generate_series(1, 300) g) WHERE id = 8;
CREATE TABLE guest (LIKE visited INCLUDING ALL);
CREATE TABLE bough (LIKE grafted INCLUDING ALL) PARTITION BY RANGE (id);
CREATE TABLE twig PARTITION OF bough DEFAULT;
INSERT INTO bough VALUES (2, 1, 'grown aside');
CREATE TABLE split_rest PARTITION OF split DEFAULT;
INSERT INTO split VALUES (2, 1, 'to move'), (3, 1, 'to stay');
CREATE TABLE bare (id int PRIMARY KEY) PARTITION BY RANGE (id);
CREATE TABLE barren (id int PRIMARY KEY) PARTITION BY RANGE (id);
CREATE PUBLICATION pub FOR TABLE deep, visited, returned, brief, emptied, grafted, split, bare, barren
    WITH (publish_via_partition_root = true);
-- changes
UPDATE deep SET k = 2 WHERE k = 1 AND id = 1;
UPDATE deep SET k = 4 WHERE k = 3 AND id = 8;
UPDATE deep_2 SET k = k WHERE id = 8;
DELETE FROM deep_2 WHERE id IN (3, 4);

ALTER TABLE visited ATTACH PARTITION guest FOR VALUES IN (2);
INSERT INTO visited VALUES (2, 1, 'visiting');
ALTER TABLE visited DETACH PARTITION guest;
INSERT INTO guest VALUES (2, 2, 'gone home');

ALTER TABLE returned DETACH PARTITION returned_1;
DELETE FROM returned_1 WHERE id = 1;
ALTER TABLE returned ATTACH PARTITION returned_1 FOR VALUES IN (1);

CREATE TABLE brief_2 PARTITION OF brief FOR VALUES IN (2);
INSERT INTO brief VALUES (2, 1, 'brief');
DROP TABLE brief_2;

CREATE TABLE emptied_2 PARTITION OF emptied FOR VALUES IN (2);
INSERT INTO emptied VALUES (2, 1, 'truncated');
TRUNCATE emptied_2;

ALTER TABLE grafted ATTACH PARTITION bough FOR VALUES IN (2);

BEGIN;
ALTER TABLE split DETACH PARTITION split_rest;
CREATE TABLE split_2 PARTITION OF split FOR VALUES IN (2);
WITH moved AS (DELETE FROM split_rest WHERE k = 2 RETURNING *) INSERT INTO split TABLE moved;
ALTER TABLE split ATTACH PARTITION split_rest DEFAULT;
COMMIT;

CREATE TABLE bare_all PARTITION OF bare DEFAULT;
INSERT INTO bare VALUES (1);
