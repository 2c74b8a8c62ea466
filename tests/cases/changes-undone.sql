-- DDL that is applied, written under and reverted leaves the catalog as it was, but not the rows.
-- min: 13
CREATE TABLE mould (id int PRIMARY KEY, a text NOT NULL, b text);
INSERT INTO mould SELECT g, 'a' || g, 'b' || g FROM generate_series(1, 3) g;
SELECT format('CREATE TABLE %I (LIKE mould INCLUDING ALL); INSERT INTO %1$I TABLE mould', name)
FROM unnest('{unlisted, renamed, swapped, widened, retyped, east, west, reidentified, unkeyed}'::text[]) name \gexec
CREATE SCHEMA here;
CREATE TABLE here.moved (LIKE mould INCLUDING ALL);
INSERT INTO here.moved TABLE mould;
CREATE PUBLICATION pub FOR TABLE unlisted, renamed, swapped, widened, retyped, east, west, reidentified, unkeyed, here.moved;
-- changes
ALTER PUBLICATION pub DROP TABLE unlisted;
DELETE FROM unlisted WHERE id = 1;
INSERT INTO unlisted VALUES (4, 'private');
UPDATE unlisted SET a = 'shown' WHERE id = 4;
ALTER PUBLICATION pub ADD TABLE unlisted;

BEGIN;
ALTER TABLE renamed RENAME TO aside;
TRUNCATE aside;
INSERT INTO aside VALUES (4, 'under another name');
ALTER TABLE aside RENAME TO renamed;
COMMIT;

ALTER TABLE swapped RENAME a TO c; ALTER TABLE swapped RENAME b TO a; ALTER TABLE swapped RENAME c TO b;
UPDATE swapped SET a = 'really b' WHERE id = 1;
ALTER TABLE swapped RENAME a TO c; ALTER TABLE swapped RENAME b TO a; ALTER TABLE swapped RENAME c TO b;

ALTER TABLE widened ADD c int;
UPDATE widened SET c = 1 WHERE id = 1;
ALTER TABLE widened DROP c;

ALTER TABLE retyped ALTER b TYPE char(1) USING left(b, 1);
ALTER TABLE retyped ALTER b TYPE text;

BEGIN;
ALTER TABLE east RENAME TO spare; ALTER TABLE west RENAME TO east; ALTER TABLE spare RENAME TO west;
DELETE FROM east WHERE id = 1;
INSERT INTO west VALUES (4, 'really east');
ALTER TABLE east RENAME TO spare; ALTER TABLE west RENAME TO east; ALTER TABLE spare RENAME TO west;
COMMIT;

BEGIN;
CREATE UNIQUE INDEX by_a ON reidentified (a);
ALTER TABLE reidentified REPLICA IDENTITY USING INDEX by_a;
DELETE FROM reidentified WHERE id = 1;
UPDATE reidentified SET id = 20 WHERE id = 2;
ALTER TABLE reidentified REPLICA IDENTITY DEFAULT;
COMMIT;

BEGIN;
ALTER TABLE unkeyed DROP CONSTRAINT unkeyed_pkey, REPLICA IDENTITY FULL;
INSERT INTO unkeyed VALUES (1, 'twin');
DELETE FROM unkeyed WHERE a = 'twin';
ALTER TABLE unkeyed ADD PRIMARY KEY (id), REPLICA IDENTITY DEFAULT;
COMMIT;

ALTER SCHEMA here RENAME TO there;
DELETE FROM there.moved WHERE id = 1;
ALTER SCHEMA there RENAME TO here;
UPDATE here.moved SET a = 'home again' WHERE id = 2;
