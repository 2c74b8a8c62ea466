INSERT INTO documents VALUES (901, 300, 'the first of a new tenant');
UPDATE documents SET tenant_id = 2 WHERE id = 1;
DELETE FROM documents WHERE id = 3;
