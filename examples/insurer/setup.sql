-- An insurer's database. Every person and number here is generated. Together the tables have each type that
-- pgsluice maps to Avro.

CREATE TYPE claim_status AS ENUM ('open', 'approved', 'rejected');
CREATE DOMAIN percent AS numeric(5, 2) CHECK (VALUE BETWEEN 0 AND 100);

CREATE TABLE policies (
  id            int PRIMARY KEY,
  holder_name   text,
  national_id   text,
  reference     uuid,
  product       varchar(20),
  is_active     boolean,
  drivers       smallint,
  premium       money,
  discount      percent,
  signed_on     date,
  cover         daterange,
  waiting_time  interval,
  riders        text[] NOT NULL DEFAULT '{}',
  terms         jsonb,
  risk          real
);

CREATE TABLE claims (
  id             bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
  policy_id      int NOT NULL,
  medical_notes  text,
  amount         numeric(12, 2) NOT NULL,
  status         claim_status NOT NULL DEFAULT 'open',
  filed_at       timestamptz NOT NULL DEFAULT now(),
  incident_at    timestamp,
  call_back_at   time,
  latitude       double precision,
  photo          oid,
  photo_digest   bytea,
  estimates      numeric(12, 2)[] NOT NULL DEFAULT '{}'
);

CREATE TABLE payments (
  claim_id       bigint,
  instalment     int,
  iban           text,
  amount         numeric(12, 2),
  exchange_rate  numeric,
  paid_at        timestamptz(3),
  booked_at      timestamp(3),
  PRIMARY KEY (claim_id, instalment)
);

INSERT INTO policies
SELECT g, 'private person ' || g, 'private id ' || g, md5(g::text)::uuid, (ARRAY['motor', 'home', 'santé'])[1 + g % 3],
       g % 7 > 0, nullif(g % 4, 0), (200 + g * 1.37)::money, g % 40 / 1.6, date '1965-01-01' + g * 20,
       daterange(date '2024-01-01' + g, date '2025-01-01' + g), make_interval(months => g % 4, hours => g % 50),
       (ARRAY['glass', 'legal, abroad', NULL])[:g % 4], jsonb_build_object('excess', g % 5 * 100), 1 / g::real
FROM generate_series(1, 1000) g;

INSERT INTO claims (policy_id, medical_notes, amount, filed_at, incident_at, call_back_at, latitude, photo,
                    photo_digest, estimates)
SELECT 1 + g % 1000, 'private note ' || g, g * 7919 % 500000 / 100.0,
       timestamptz '2024-01-01 00:00Z' + g * interval '1:00:00.000123',
       timestamp '2023-12-30' + g * interval '0:59:59.999001', time '08:00' + g * interval '7.000007 s',
       50 + sin(g), 4000000000 + g, sha256(int4send(g)), ARRAY[g / 4.0, -0.01]
FROM generate_series(1, 3000) g;

INSERT INTO payments
SELECT id, instalment, 'private iban ' || id, amount / 2, 1 + id / 7000.0, filed_at + interval '3 days',
       incident_at + interval '6 days'
FROM claims, generate_series(1, 2) instalment
WHERE id % 3 = 0;
