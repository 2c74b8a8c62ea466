-- An unchanged out-of-line value is reread through the root when its partitions differ in column order and replica identity. It needs ICU, which the test servers have from version 17.
-- min: 17
CREATE COLLATION ignore_case (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
CREATE TABLE account (region int, login text COLLATE ignore_case NOT NULL, visits int NOT NULL, profile text) PARTITION BY LIST (region);
ALTER TABLE account ALTER region SET NOT NULL, ALTER profile SET STORAGE EXTERNAL;
CREATE UNIQUE INDEX account_identity ON account (region, login COLLATE "C");
ALTER TABLE account REPLICA IDENTITY USING INDEX account_identity;
CREATE TABLE account_1 PARTITION OF account FOR VALUES IN (1);
CREATE UNIQUE INDEX account_1_identity ON account_1 (visits, login COLLATE "POSIX", region);
ALTER TABLE account_1 REPLICA IDENTITY USING INDEX account_1_identity;
CREATE TABLE account_2 (profile text, visits int NOT NULL, login text COLLATE ignore_case NOT NULL, region int NOT NULL);
ALTER TABLE account_2 ALTER profile SET STORAGE EXTERNAL, REPLICA IDENTITY FULL;
ALTER TABLE account ATTACH PARTITION account_2 FOR VALUES IN (2);
INSERT INTO account SELECT region, login, 0, repeat(login || region, 1500) FROM generate_series(1, 2) region, unnest('{kim,KIM}'::text[]) login;
CREATE PUBLICATION pub FOR TABLE account WITH (publish_via_partition_root);
-- changes
UPDATE account SET visits = 1;
