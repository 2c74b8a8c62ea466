-- A keyed table that a restore drops and recreates, with its primary key last, matches its topic at the end and blocks no other table.
-- min: 13
CREATE TABLE item (id int PRIMARY KEY, quantity int);
CREATE TABLE supplier (id int PRIMARY KEY, city text);
INSERT INTO item VALUES (1, 0);
INSERT INTO supplier VALUES (1, 'Bern'), (3, 'Kyiv');
CREATE PUBLICATION pub FOR ALL TABLES;
-- changes
DROP TABLE supplier;
CREATE TABLE supplier (id int NOT NULL, city text);
INSERT INTO supplier VALUES (1, 'Oslo'), (2, 'Lima');
SELECT pg_sleep(1.5);
ALTER TABLE ONLY supplier ADD CONSTRAINT supplier_pkey PRIMARY KEY (id);
UPDATE supplier SET city = 'Riga' WHERE id = 1;
UPDATE item SET quantity = 1;
