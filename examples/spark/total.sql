-- One row has the version of each table at a watermark. Read it once, and use it for every table.
DECLARE OR REPLACE VARIABLE table_versions MAP<STRING, BIGINT>;
SET VARIABLE table_versions = (SELECT max_by(versions, sequence) FROM pgsluice_watermarks WHERE is_complete);
EXECUTE IMMEDIATE 'CREATE OR REPLACE TEMPORARY VIEW checking_at_watermark AS
  SELECT * FROM checking VERSION AS OF ' || table_versions['checking'];
EXECUTE IMMEDIATE 'CREATE OR REPLACE TEMPORARY VIEW savings_at_watermark AS
  SELECT * FROM savings VERSION AS OF ' || table_versions['savings'];

SELECT sum(c.balance) AS checking, sum(s.balance) AS savings, sum(c.balance) + sum(s.balance) AS total
FROM checking_at_watermark c FULL JOIN savings_at_watermark s USING (id);
