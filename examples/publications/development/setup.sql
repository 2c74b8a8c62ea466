-- All rows are generated.

CREATE TABLE customers (id int PRIMARY KEY, email text NOT NULL, full_name text NOT NULL, plan text NOT NULL);
CREATE TABLE orders (id int PRIMARY KEY, customer_id bigint NOT NULL REFERENCES customers, cents int NOT NULL, address text);

INSERT INTO customers
SELECT n, 'private' || n || '@example.com', 'private name ' || n, 'plan ' || n FROM generate_series(1, 10) n;
INSERT INTO orders SELECT n, n % 10 + 1, n * 100, 'private address' FROM generate_series(1, 30) n;
