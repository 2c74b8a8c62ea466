-- Renaming a partitioned root sends no new Relation, so its rows must still reach the topic of the name that it has now.
-- min: 13
SELECT format('CREATE TABLE %I (id int PRIMARY KEY, v text) PARTITION BY HASH (id);
               CREATE TABLE %I PARTITION OF %1$I FOR VALUES WITH (MODULUS 1, REMAINDER 0);
               INSERT INTO %1$I VALUES (1, ''old''), (2, ''old'')', name, name || '_all')
FROM unnest('{returns, moves, north, south}'::text[]) name \gexec
CREATE PUBLICATION pub FOR TABLE returns, moves, north, south WITH (publish_via_partition_root = true);
-- changes
BEGIN;
ALTER TABLE returns RENAME TO away;
DELETE FROM away WHERE id = 1;
ALTER TABLE away RENAME TO returns;
COMMIT;

INSERT INTO moves VALUES (3, 'before');
ALTER TABLE moves RENAME TO moved;

INSERT INTO north VALUES (3, 'was north');
INSERT INTO south VALUES (4, 'was south');
BEGIN;
ALTER TABLE north RENAME TO aside;
ALTER TABLE south RENAME TO north;
ALTER TABLE aside RENAME TO south;
COMMIT;

-- It is renamed twice, with time for a repair in between, so that only the stream can deliver the last rows.
SELECT format('SELECT pg_sleep(1.5);
               INSERT INTO returns VALUES (%s, ''after''); INSERT INTO moved VALUES (%1$s, ''after'');
               INSERT INTO north VALUES (%1$s, ''now north''); INSERT INTO south VALUES (%1$s, ''now south'')', id)
FROM generate_series(5, 6) id \gexec
