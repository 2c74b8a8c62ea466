-- All rows are generated.

CREATE TABLE documents (id int PRIMARY KEY, tenant_id int NOT NULL, title text NOT NULL);

INSERT INTO documents SELECT n, (n - 1) % 299 + 1, 'document ' || n FROM generate_series(1, 900) n;
