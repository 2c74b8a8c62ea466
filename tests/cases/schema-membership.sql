-- Tables enter and leave a published schema, and go unlogged and back, with no change to the publication itself.
-- min: 15
CREATE SCHEMA shop;
CREATE SCHEMA depot;
CREATE SCHEMA attic;
SELECT format('CREATE TABLE %s (id int PRIMARY KEY, v text); INSERT INTO %1$s VALUES (1, ''old''), (2, ''old'')', name)
FROM unnest('{shop.leaving, shop.returning, shop.unlogged, shop.remade, attic.arriving, depot.stock}'::text[]) name \gexec
CREATE UNLOGGED TABLE shop.staged AS TABLE shop.leaving;
ALTER TABLE shop.staged ADD PRIMARY KEY (id);
CREATE TABLE shop.tree (id int PRIMARY KEY) PARTITION BY RANGE (id);
CREATE TABLE attic.leaf PARTITION OF shop.tree DEFAULT;
INSERT INTO shop.tree VALUES (1);
CREATE PUBLICATION pub FOR TABLES IN SCHEMA shop, depot;
-- changes
ALTER TABLE shop.leaving SET SCHEMA attic;
INSERT INTO attic.leaving VALUES (3, 'private');

ALTER TABLE shop.returning SET SCHEMA attic;
DELETE FROM attic.returning WHERE id = 1;
ALTER TABLE attic.returning SET SCHEMA shop;

ALTER TABLE attic.arriving SET SCHEMA shop;
UPDATE shop.arriving SET v = 'arrived' WHERE id = 1;

ALTER TABLE shop.unlogged SET UNLOGGED;
DELETE FROM shop.unlogged WHERE id = 1;
ALTER TABLE shop.unlogged SET LOGGED;
ALTER TABLE shop.staged SET LOGGED;

UPDATE shop.remade SET v = 'doomed';
DROP TABLE shop.remade;
CREATE TABLE shop.remade (id bigint PRIMARY KEY, w int);
INSERT INTO shop.remade VALUES (2, 2), (3, 3);

UPDATE depot.stock SET v = 'before' WHERE id = 1;
ALTER SCHEMA depot RENAME TO warehouse;
DELETE FROM warehouse.stock WHERE id = 2;

INSERT INTO shop.tree VALUES (2);
