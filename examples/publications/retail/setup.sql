-- All rows are generated.

CREATE TABLE stock (sku int PRIMARY KEY, label text NOT NULL, active boolean NOT NULL, quantity int NOT NULL);

INSERT INTO stock SELECT n, 'item ' || n, n % 5 <> 0, n % 4 FROM generate_series(1, 100) n;
