-- All rows are generated.

CREATE TABLE payments (
  id int PRIMARY KEY,
  cents int NOT NULL,
  status text NOT NULL,
  card_number text NOT NULL,
  security_code text
);

INSERT INTO payments
SELECT n, n * 150, 'authorized', 'private-card-' || to_char(n, 'FM0000'), 'private code' FROM generate_series(1, 20) n;
