UPDATE policies SET premium = premium * 1.04, riders = riders || 'towing'::text WHERE id % 5 = 0;
UPDATE policies SET id = id + 1000 WHERE id <= 3;
UPDATE claims SET status = 'approved' WHERE id % 2 = 0;
DELETE FROM claims WHERE id % 11 = 0;

-- The ledger is rebuilt.
TRUNCATE payments;
INSERT INTO payments
SELECT id, 1, 'private iban ' || id, amount, 1, filed_at + interval '1 day', incident_at + interval '4 days'
FROM claims WHERE status = 'approved';
