-- All rows are generated.

CREATE TABLE appointments (
  id int PRIMARY KEY,
  department text NOT NULL,
  status text NOT NULL,
  patient_name text NOT NULL,
  ssn text NOT NULL,
  date_of_birth date NOT NULL,
  diagnosis_code text
);

INSERT INTO appointments
SELECT n, 'department ' || n % 3, 'booked', 'private name ' || n, 'private ssn ' || n, date '1970-01-01' + n, 'private code'
FROM generate_series(1, 20) n;
