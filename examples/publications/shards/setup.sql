-- All rows are generated.

CREATE TABLE orders (id int PRIMARY KEY, cents int NOT NULL);

INSERT INTO orders SELECT n, n * 100 FROM generate_series(1, 10) n;
