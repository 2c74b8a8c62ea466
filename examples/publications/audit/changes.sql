INSERT INTO audit_log VALUES (11, 'action 11');
UPDATE audit_log SET action = 'rewritten' WHERE entry = 1;
DELETE FROM audit_log WHERE entry <= 5;
TRUNCATE audit_log;
INSERT INTO audit_log VALUES (12, 'action 12');
