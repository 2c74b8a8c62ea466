-- A clinic that shares its schedule and its European orders, and nothing about its patients. The data is generated.

CREATE TABLE appointments (
  id int PRIMARY KEY,
  department text NOT NULL,
  starts_at timestamptz NOT NULL,
  status text NOT NULL DEFAULT 'booked',
  patient_name text NOT NULL,
  birth_date date NOT NULL,
  national_id text NOT NULL,
  diagnosis text
);

CREATE TABLE orders (
  id int PRIMARY KEY,
  region text NOT NULL,
  item text NOT NULL,
  total numeric(10, 2) NOT NULL
);

-- PostgreSQL refuses updates and deletes unless the replica identity covers the filter's columns.
CREATE UNIQUE INDEX orders_identity ON orders (id, region);
ALTER TABLE orders REPLICA IDENTITY USING INDEX orders_identity;

INSERT INTO appointments VALUES
  (1, 'cardiology', '2030-03-04 09:00Z', 'booked', 'Patient 0001', '1961-07-12', '900-11-0001', 'arrhythmia'),
  (2, 'dermatology', '2030-03-04 09:30Z', 'booked', 'Patient 0002', '1988-01-30', '900-11-0002', 'eczema');
INSERT INTO orders VALUES (1, 'eu', 'gloves', 18.50), (2, 'us', 'masks', 42.00), (3, 'eu', 'gauze', 7.25);

CREATE PUBLICATION pub FOR
  TABLE appointments (id, department, starts_at, status),
  TABLE orders WHERE (region = 'eu');
