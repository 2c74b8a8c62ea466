-- A keyless table is replayed by whole rows, so the `before` of each update or delete must equal an earlier record.
-- min: 13
CREATE TYPE mood AS ENUM ('glad', 'sad');
SELECT format('CREATE TABLE %I (n int, v text); ALTER TABLE %1$I REPLICA IDENTITY FULL;
               INSERT INTO %1$I VALUES (1, ''twin''), (1, ''twin''), (2, ''other''), (3, NULL)', name)
FROM unnest('{truncated, widened, defaulted, narrowed, recomputed, unlisted}'::text[]) name \gexec
CREATE TABLE relabelled (n int, v mood);
ALTER TABLE relabelled REPLICA IDENTITY FULL;
INSERT INTO relabelled VALUES (1, 'sad'), (2, 'sad');
CREATE TYPE pair AS (a int);
CREATE TABLE reshaped (n int, v pair);
ALTER TABLE reshaped REPLICA IDENTITY FULL;
INSERT INTO reshaped VALUES (1, '(1)'), (2, '(2)');
CREATE PUBLICATION pub FOR TABLE truncated, widened, defaulted, narrowed, recomputed, unlisted, relabelled, reshaped;
-- changes
ALTER TABLE recomputed ALTER n TYPE int USING n * 10;
DELETE FROM recomputed WHERE n = 20;

ALTER PUBLICATION pub DROP TABLE unlisted;
INSERT INTO unlisted VALUES (4, 'unseen'), (5, 'unseen');
ALTER PUBLICATION pub ADD TABLE unlisted;
DELETE FROM unlisted WHERE n = 4;

ALTER TYPE mood RENAME VALUE 'sad' TO 'blue';
DELETE FROM relabelled WHERE n = 1;

ALTER TYPE pair ADD ATTRIBUTE b int;
DELETE FROM reshaped WHERE n = 1;

BEGIN;
INSERT INTO truncated VALUES (4, 'before');
TRUNCATE truncated;
INSERT INTO truncated VALUES (5, 'after'), (5, 'after');
COMMIT;

ALTER TABLE widened ADD w int;
UPDATE widened SET w = 1 WHERE n = 1;

UPDATE defaulted SET v = 'before' WHERE n = 3;
ALTER TABLE defaulted ADD w int DEFAULT 7;
DELETE FROM defaulted WHERE n = 2;

ALTER TABLE narrowed DROP v;
UPDATE narrowed SET n = 9 WHERE n = 1;
