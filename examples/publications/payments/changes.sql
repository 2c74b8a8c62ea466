INSERT INTO payments VALUES (42, 990, 'authorized', 'private-card-0042', 'private code');
UPDATE payments SET status = 'captured', security_code = NULL WHERE id <= 5;
