-- All rows are generated.

CREATE TABLE users (
  id int PRIMARY KEY,
  email text NOT NULL,
  address text NOT NULL,
  consent boolean -- null: not asked yet
);

INSERT INTO users
SELECT n, 'user' || n || '@example.com', 'private address ' || n, (ARRAY[NULL, true, false])[n % 3 + 1]
FROM generate_series(1, 9) n;
