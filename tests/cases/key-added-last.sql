-- A table that is filled first and gets its primary key afterwards becomes keyed without operator action.
-- min: 13
CREATE TABLE price (id int PRIMARY KEY, cents int);
INSERT INTO price VALUES (1, 100), (2, 200);
CREATE PUBLICATION pub FOR ALL TABLES;
-- changes
CREATE TABLE price_next AS SELECT id, cents * 2 AS cents FROM price;
SELECT pg_sleep(1.5);
ALTER TABLE price_next ADD PRIMARY KEY (id);
UPDATE price_next SET cents = 1 WHERE id = 1;
DELETE FROM price_next WHERE id = 2;
