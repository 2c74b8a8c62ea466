-- Columns dropped, renamed, swapped, re-added and retyped, with a table for each so that no repair hides another.
-- min: 13
CREATE TABLE mould (id int PRIMARY KEY, a varchar(10), b varchar(10), n numeric(6, 2), at timestamp);
INSERT INTO mould SELECT g, 'a' || g, 'b' || g, g, '2020-01-01' FROM generate_series(1, 3) g;
SELECT format('CREATE TABLE %I (LIKE mould INCLUDING ALL); INSERT INTO %1$I TABLE mould', name)
FROM unnest('{dropped, swapped, readded, rekeyed, relabelled, recomputed, defaulted, volatile, shifted}'::text[]) name \gexec
CREATE PUBLICATION pub FOR TABLE dropped, swapped, readded, rekeyed, relabelled, recomputed, defaulted, volatile, shifted;
-- changes
UPDATE dropped SET a = 'doomed' WHERE id = 1;
ALTER TABLE dropped DROP a;
UPDATE dropped SET b = 'left' WHERE id = 2;

ALTER TABLE swapped RENAME a TO c;
ALTER TABLE swapped RENAME b TO a;
UPDATE swapped SET c = 'midway' WHERE id = 1;
ALTER TABLE swapped RENAME c TO b;

UPDATE readded SET at = '2021-01-01' WHERE id = 1;
ALTER TABLE readded DROP at, ADD at timestamp;

DELETE FROM rekeyed WHERE id = 1;
ALTER TABLE rekeyed RENAME id TO interim;
UPDATE rekeyed SET interim = 20 WHERE interim = 2;
ALTER TABLE rekeyed RENAME interim TO code;
ALTER TABLE rekeyed RENAME a TO id;
INSERT INTO rekeyed VALUES (4, 'not the key'::varchar(10));

SET TimeZone = 'UTC';
ALTER TABLE relabelled ALTER a TYPE text, ALTER n TYPE numeric(12, 2);
UPDATE relabelled SET a = 'longer than ten letters', n = 1234567890.12 WHERE id = 1;
ALTER TABLE relabelled ALTER at TYPE timestamptz, ALTER n TYPE numeric;

ALTER TABLE recomputed ALTER a TYPE varchar(10) USING upper(a), ALTER id TYPE int USING id + 1;

ALTER TABLE defaulted ADD c int DEFAULT 7;
ALTER TABLE defaulted ALTER c DROP DEFAULT;
VACUUM FULL defaulted;

ALTER TABLE volatile ADD c serial;

ALTER TABLE shifted ADD c text;
UPDATE shifted SET c = 'first' WHERE id = 1;
ALTER TABLE shifted RENAME c TO d;
ALTER TABLE shifted ADD c text;
