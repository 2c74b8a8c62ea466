-- Partitions published as leaves, and the children of a table, each have a topic with their own rows and columns only.
-- min: 13
CREATE TABLE sale (k int, id int, memo text, PRIMARY KEY (k, id)) PARTITION BY LIST (k);
CREATE TABLE sale_1 PARTITION OF sale FOR VALUES IN (1);
CREATE TABLE sale_2 PARTITION OF sale FOR VALUES IN (2) PARTITION BY HASH (id);
CREATE TABLE sale_2_0 PARTITION OF sale_2 FOR VALUES WITH (MODULUS 1, REMAINDER 0);
CREATE TABLE sale_3 PARTITION OF sale FOR VALUES IN (3);
CREATE TABLE sale_4 (memo text, id int, k int, PRIMARY KEY (k, id));
INSERT INTO sale SELECT k, id, 'old' FROM generate_series(1, 3) k, generate_series(1, 3) id;
INSERT INTO sale_4 VALUES ('aside', 1, 4), ('aside', 2, 4);
CREATE TABLE animal (id int PRIMARY KEY, name text, story text);
CREATE TABLE bird (wings int, PRIMARY KEY (id)) INHERITS (animal);
INSERT INTO animal SELECT 1, 'ox', string_agg(md5(g::text), '') FROM generate_series(1, 300) g;
INSERT INTO bird VALUES (1, 'owl', 'same key', 2), (2, 'emu', NULL, 2);
CREATE PUBLICATION pub FOR TABLE sale, animal;
CREATE TABLE pet (PRIMARY KEY (id)) INHERITS (animal);
INSERT INTO pet VALUES (1, 'private', 'private');
-- changes
UPDATE sale SET k = 2, id = 10 WHERE k = 1 AND id = 1;
TRUNCATE sale_2;
INSERT INTO sale VALUES (2, 1, 'after the truncate');
ALTER TABLE sale DETACH PARTITION sale_3;
DELETE FROM sale_3 WHERE id = 1;
ALTER TABLE sale ATTACH PARTITION sale_3 FOR VALUES IN (3);
UPDATE sale_4 SET memo = 'still aside' WHERE id = 1;
ALTER TABLE sale ATTACH PARTITION sale_4 FOR VALUES IN (4);
DELETE FROM sale WHERE k = 4 AND id = 2;
CREATE TABLE sale_5 PARTITION OF sale FOR VALUES IN (5);
INSERT INTO sale VALUES (5, 1, 'new');

UPDATE animal SET name = name || '!';
ALTER TABLE animal ADD legs int DEFAULT 4;
ALTER TABLE bird NO INHERIT animal;
DELETE FROM bird WHERE id = 2;
