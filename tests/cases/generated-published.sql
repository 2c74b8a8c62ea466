-- Stored generated columns are sent when the publication asks for them, and follow a new expression. Virtual ones never are.
-- min: 18
SELECT format('CREATE TABLE %I (id int PRIMARY KEY, w int, twice int GENERATED ALWAYS AS (w * 2) STORED,
                   thrice int GENERATED ALWAYS AS (w * 3) VIRTUAL);
               INSERT INTO %1$I VALUES (1, 1), (2, 2)', name)
FROM unnest('{steady, redefined, extended, listed, unlisted}'::text[]) name \gexec
CREATE PUBLICATION pub FOR TABLE steady, redefined, extended, listed (id, twice), unlisted (id, w)
    WITH (publish_generated_columns = stored);
-- changes
UPDATE steady SET w = 5 WHERE id = 1;
ALTER TABLE steady ALTER twice DROP EXPRESSION;
ALTER TABLE redefined ALTER twice SET EXPRESSION AS (w + 100);
ALTER TABLE extended ADD square int GENERATED ALWAYS AS (w * w) STORED;
UPDATE listed SET w = 5 WHERE id = 1;
UPDATE unlisted SET w = 5 WHERE id = 1;
