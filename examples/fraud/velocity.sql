-- A policy's third claim within ten minutes. Run it after `pgsluice schema claims --for flink`.
SELECT id AS claim_id, policy_id
FROM (
  SELECT id, policy_id, filed_at, LAG(filed_at, 2) OVER (PARTITION BY policy_id ORDER BY arrival) AS two_before
  FROM (SELECT *, PROCTIME() AS arrival FROM claims_changes WHERE `__cause` = 'change' AND `__op` = 'c')
)
WHERE two_before > filed_at - INTERVAL '10' MINUTE;
