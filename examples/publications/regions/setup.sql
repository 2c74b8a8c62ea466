-- All rows are generated.

CREATE TABLE orders (id int PRIMARY KEY, region text NOT NULL, cents int NOT NULL);

INSERT INTO orders SELECT n, (ARRAY['us', 'eu'])[n % 2 + 1], n * 100 FROM generate_series(1, 20) n;
