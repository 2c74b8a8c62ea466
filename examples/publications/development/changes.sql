INSERT INTO customers VALUES (11, 'private11@example.com', 'private name 11', 'plan 11');
INSERT INTO orders VALUES (31, 11, 3100, 'private address'), (32, 1, 3200, 'private address');
