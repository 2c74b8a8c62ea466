UPDATE orders SET region = 'us' WHERE id = 1;
UPDATE orders SET cents = cents + 1 WHERE id IN (2, 3);
INSERT INTO orders VALUES (21, 'eu', 2100);
