-- An unchanged out-of-line value is read by key, whatever the key's type, and also when the key itself is out of line.
-- min: 13
CREATE EXTENSION citext;
CREATE TYPE mood AS ENUM ('glad', 'sad');
CREATE DOMAIN feeling AS mood;
CREATE DOMAIN temper AS feeling;
CREATE TYPE pair AS (a int, b text);
CREATE FUNCTION noise(blocks int) RETURNS text LANGUAGE sql AS $$SELECT string_agg(md5(g::text), '') FROM generate_series(1, blocks) g$$;
CREATE TABLE many (
    name citext, id uuid, code char(4), bits bit(3), raw bytea, at timestamptz, amount numeric, span interval, tags text[],
    mood mood, temper temper, pair pair, "it's" text, n int, body text,
    PRIMARY KEY (id, name, code, bits, raw, at, amount, span, tags, mood, temper, pair, "it's")
);
INSERT INTO many SELECT 'MiXed', md5(g::text)::uuid, 'ab', '101', '\x00ff', '2020-01-01 00:00:00.5+02', 1.50, '1 mon -2 s',
    '{a,"b c"}', 'sad', 'glad', '(1,"x y")', E'quote '' slash \\ tab \t', 0, g || noise(300) FROM generate_series(1, 3) g;
CREATE TABLE long_key (id text PRIMARY KEY, n int, body text);
ALTER TABLE long_key ALTER id SET STORAGE EXTERNAL;
INSERT INTO long_key SELECT g || noise(70), g, noise(300) FROM generate_series(1, 4) g;
CREATE TABLE reidentified (id int PRIMARY KEY, n int NOT NULL, body text, CONSTRAINT wider UNIQUE (id, n));
INSERT INTO reidentified SELECT g, 0, g || noise(300) FROM generate_series(1, 3) g;
CREATE TYPE side AS ENUM ('left', 'right');
CREATE TABLE relabelled (id side PRIMARY KEY, n int, body text);
INSERT INTO relabelled VALUES ('left', 0, noise(300)), ('right', 0, noise(301));
CREATE TABLE narrowed (id bigint PRIMARY KEY, n int, body text);
INSERT INTO narrowed VALUES (1, 0, noise(300)), (5000000000, 0, noise(301));
CREATE PUBLICATION pub FOR TABLE many, long_key, reidentified, relabelled, narrowed;
-- changes
ALTER TYPE pair RENAME TO couple;
UPDATE many SET n = 1;
UPDATE many SET name = 'mixED', amount = 1.5 WHERE id = md5('1')::uuid;

UPDATE long_key SET n = 10 WHERE n = 1;
UPDATE long_key SET id = 'short' WHERE n = 2;
DELETE FROM long_key WHERE n = 3;

ALTER TABLE reidentified REPLICA IDENTITY FULL;
UPDATE reidentified SET n = 1 WHERE id = 1;
ALTER TABLE reidentified REPLICA IDENTITY USING INDEX wider;
UPDATE reidentified SET n = 2 WHERE id = 2;
ALTER TABLE reidentified REPLICA IDENTITY DEFAULT;
UPDATE reidentified SET id = 30 WHERE id = 3;

UPDATE relabelled SET n = 1;
ALTER TYPE side RENAME VALUE 'left' TO 'port';

UPDATE narrowed SET n = 1;
DELETE FROM narrowed WHERE id > 1;
ALTER TABLE narrowed ALTER id TYPE int;
