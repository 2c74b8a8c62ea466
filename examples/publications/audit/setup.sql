-- All rows are generated.

CREATE TABLE audit_log (entry int NOT NULL, action text NOT NULL);

INSERT INTO audit_log SELECT n, 'action ' || n FROM generate_series(1, 10) n;
