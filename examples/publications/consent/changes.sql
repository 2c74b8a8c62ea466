UPDATE users SET consent = false WHERE id = 1; -- withdraws
UPDATE users SET consent = NULL WHERE id = 4;  -- is to be asked again
UPDATE users SET consent = true WHERE id = 3;  -- agrees
UPDATE users SET email = 'private@example.com' WHERE id = 2;
