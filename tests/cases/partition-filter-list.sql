-- Via a root, the root's filter and column list apply to every leaf, whatever the leaf's own filter, list and column
-- order.
-- min: 15
CREATE TABLE visit (k int, id int, secret text, notes text, seen int, PRIMARY KEY (k, id)) PARTITION BY LIST (k);
CREATE TABLE visit_1 PARTITION OF visit FOR VALUES IN (1);
CREATE TABLE visit_2 (seen int, notes text, secret text, id int, k int, PRIMARY KEY (k, id));
CREATE TABLE visit_3 (LIKE visit_2 INCLUDING ALL);
ALTER TABLE visit ATTACH PARTITION visit_2 FOR VALUES IN (2);
INSERT INTO visit SELECT k, id, 'private', CASE WHEN id < 10 THEN long ELSE 'private' END, 0
FROM generate_series(1, 2) k, unnest('{1, 2, 3, 11}'::int[]) id,
    (SELECT string_agg(md5(g::text), '') AS long FROM generate_series(1, 300) g) story;
INSERT INTO visit_3 VALUES (0, 'shown', 'private', 1, 3), (0, 'private', 'private', 11, 3);
CREATE PUBLICATION pub FOR TABLE visit (k, id, notes, seen) WHERE (id < 10), visit_1 WHERE (id = 11)
    WITH (publish_via_partition_root = true);
-- changes
UPDATE visit SET seen = 1;
UPDATE visit SET id = 12, notes = 'private' WHERE id = 2;
UPDATE visit SET id = 13 WHERE id = 3;
UPDATE visit SET id = 4 WHERE id = 13;
ALTER TABLE visit ATTACH PARTITION visit_3 FOR VALUES IN (3);
UPDATE visit SET seen = 2 WHERE id IN (1, 11);
