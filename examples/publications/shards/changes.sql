-- On the first shard only.
DELETE FROM orders WHERE id = 1;
UPDATE orders SET cents = 0 WHERE id = 2;
