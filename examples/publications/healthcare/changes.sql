INSERT INTO appointments VALUES (21, 'department 0', 'booked', 'private name 21', 'private ssn 21', '1970-01-22', NULL);
UPDATE appointments SET status = 'seen', diagnosis_code = 'private new code' WHERE id = 1;
DELETE FROM appointments WHERE id = 2;
