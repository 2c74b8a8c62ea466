-- Altering an enum, a composite or a domain changes the text of stored values without changing the tables that hold them.
-- min: 13
CREATE TYPE mood AS ENUM ('glad', 'sad');
CREATE TYPE size AS ENUM ('small');
CREATE TYPE side AS ENUM ('left', 'right');
CREATE TYPE tint AS ENUM ('red');
CREATE TYPE point2 AS (x int, y int);
CREATE TYPE span AS (low int, high int);
CREATE TYPE paint AS (tint tint, litres int);
CREATE DOMAIN feeling AS mood;
CREATE DOMAIN rank AS int DEFAULT 5;
CREATE TABLE plain (id int PRIMARY KEY, v mood);
CREATE TABLE listed (id int PRIMARY KEY, v mood[]);
CREATE TABLE wrapped (id int PRIMARY KEY, v feeling);
CREATE TABLE keyed (id mood PRIMARY KEY);
CREATE TABLE fleeting (id int PRIMARY KEY, v size);
CREATE TABLE mirrored (id int PRIMARY KEY, v side);
CREATE TABLE grown (id int PRIMARY KEY, v point2);
CREATE TABLE shrunk (id int PRIMARY KEY, v span[]);
CREATE TABLE nested (id int PRIMARY KEY, v paint);
CREATE TABLE ranked (id int PRIMARY KEY);
CREATE TABLE late (id int PRIMARY KEY);
INSERT INTO plain VALUES (1, 'sad');
INSERT INTO listed VALUES (1, '{glad,sad}');
INSERT INTO wrapped VALUES (1, 'sad');
INSERT INTO keyed VALUES ('glad'), ('sad');
INSERT INTO mirrored VALUES (1, 'left');
INSERT INTO grown VALUES (1, '(1,2)');
INSERT INTO shrunk VALUES (1, '{"(1,2)"}');
INSERT INTO nested VALUES (1, '(red,3)');
INSERT INTO ranked VALUES (1);
CREATE PUBLICATION pub FOR ALL TABLES;
-- changes
ALTER TABLE late ADD v mood[];
INSERT INTO late VALUES (1, '{sad}');
ALTER TYPE mood RENAME VALUE 'sad' TO 'blue';

ALTER TYPE size ADD VALUE 'big';
INSERT INTO fleeting VALUES (1, 'big');
ALTER TYPE size RENAME VALUE 'big' TO 'large';

ALTER TYPE side RENAME VALUE 'left' TO 'spare'; ALTER TYPE side RENAME VALUE 'right' TO 'left'; ALTER TYPE side RENAME VALUE 'spare' TO 'right';
INSERT INTO mirrored VALUES (2, 'left');
ALTER TYPE side RENAME VALUE 'left' TO 'spare'; ALTER TYPE side RENAME VALUE 'right' TO 'left'; ALTER TYPE side RENAME VALUE 'spare' TO 'right';

ALTER TYPE point2 ADD ATTRIBUTE z int;
INSERT INTO grown VALUES (2, '(1,2,3)');
ALTER TYPE span DROP ATTRIBUTE low;
ALTER TYPE tint RENAME VALUE 'red' TO 'crimson';

ALTER TABLE ranked ADD v rank;
ALTER DOMAIN rank SET DEFAULT 6;
ALTER DOMAIN rank RENAME TO grade;
INSERT INTO ranked VALUES (2);
