-- A publication that publishes less for a while, and is then dropped and recreated in one transaction, keeps streaming.
-- min: 13
CREATE TABLE kept (id int PRIMARY KEY, v text);
CREATE TABLE joined (LIKE kept INCLUDING ALL);
CREATE TABLE tree (LIKE kept INCLUDING ALL) PARTITION BY RANGE (id);
CREATE TABLE leaf PARTITION OF tree DEFAULT;
INSERT INTO kept VALUES (1, 'old'), (2, 'old'), (3, 'old');
INSERT INTO joined TABLE kept;
INSERT INTO tree TABLE kept;
CREATE PUBLICATION pub FOR TABLE kept, tree;
-- changes
ALTER PUBLICATION pub SET (publish = 'insert');
DELETE FROM kept WHERE id = 1;
BEGIN;
UPDATE kept SET v = 'before' WHERE id = 2;
DROP PUBLICATION pub;
CREATE PUBLICATION pub FOR TABLE kept, joined, tree WITH (publish_via_partition_root = true);
DELETE FROM joined WHERE id = 1;
COMMIT;
UPDATE tree SET v = 'through the root' WHERE id = 1;
INSERT INTO kept VALUES (4, 'after');
