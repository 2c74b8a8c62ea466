INSERT INTO appointments VALUES
  (3, 'neurology', '2030-03-05 14:00Z', 'booked', 'Patient 0003', '1975-11-02', '900-11-0003', 'migraine');
UPDATE appointments SET status = 'seen', diagnosis = 'atrial flutter' WHERE id = 1;
DELETE FROM appointments WHERE id = 2;

INSERT INTO orders VALUES (4, 'us', 'syringes', 12.00);  -- outside the filter: nothing is sent
UPDATE orders SET region = 'eu' WHERE id = 2;            -- enters the filter: an insert
UPDATE orders SET region = 'us' WHERE id = 3;            -- leaves the filter: a delete
