-- A generator for each built-in type: an expression for a random value, and a list of edge values.

CREATE FUNCTION pick_number(low numeric, high numeric) RETURNS numeric
  LANGUAGE sql AS 'SELECT floor(low + random()::numeric * (high - low + 1))';
CREATE FUNCTION pick_int(high int) RETURNS int LANGUAGE sql AS 'SELECT pick_number(0, high)::int';
CREATE FUNCTION pick_element(choices text[]) RETURNS text LANGUAGE sql AS 'SELECT choices[1 + pick_int(cardinality(choices) - 1)]';
CREATE FUNCTION generate_string(alphabet text, size int) RETURNS text LANGUAGE sql AS $$
  SELECT coalesce(string_agg(substr(alphabet, 1 + pick_int(length(alphabet) - 1), 1), ''), '') FROM generate_series(1, size)
$$;
CREATE FUNCTION generate_hex(size int) RETURNS text LANGUAGE sql AS $$ SELECT generate_string('0123456789abcdef', size) $$;
-- Characters that COPY, arrays or JSON must escape, and UTF-8 sequences of every length.
CREATE FUNCTION generate_text() RETURNS text LANGUAGE sql AS $$ SELECT generate_string(E'aN0 ,;.{}()[]"''\\\t\n\r\b\x01é漢😀', pick_int(12)) $$;
CREATE FUNCTION generate_word() RETURNS text LANGUAGE sql AS $$ SELECT generate_string('abcxyz', 1 + pick_int(5)) $$;
-- A signed number with up to `whole` digits before the point and `fraction` digits after it.
CREATE FUNCTION generate_decimal(whole int, fraction int) RETURNS numeric LANGUAGE sql AS $$
  SELECT (pick_element('{-0,0}') || generate_string('0123456789', pick_int(whole)) || '.' || generate_string('0123456789', pick_int(fraction)))::numeric
$$;
CREATE FUNCTION generate_float(exponent int) RETURNS text
  LANGUAGE sql AS $$ SELECT (random() * 2 - 1)::numeric || 'e' || pick_number(-exponent, exponent) $$;
-- Half of the dates are near the present, and half are anywhere from 4700 BC on.
CREATE FUNCTION generate_date(last_day int) RETURNS date LANGUAGE sql AS $$
  SELECT date '2000-01-01' + CASE WHEN random() < 0.5 THEN pick_number(-40000, 40000) ELSE pick_number(-2440000, last_day) END::int
$$;
CREATE FUNCTION generate_time() RETURNS time LANGUAGE sql AS $$ SELECT time '00:00' + random() * interval '24 hours' $$;
CREATE FUNCTION generate_timestamp() RETURNS timestamp LANGUAGE sql AS 'SELECT generate_date(106000000) + generate_time()';
CREATE FUNCTION generate_points(size int) RETURNS text LANGUAGE sql AS $$
  SELECT string_agg(point(generate_decimal(4, 6), generate_decimal(4, 6))::text, ',') FROM generate_series(1, size)
$$;
CREATE FUNCTION generate_range(a anyelement, b anyelement) RETURNS text LANGUAGE sql AS $$
  SELECT format('%s"%s","%s"%s', pick_element('{[,(}'), least(a, b), greatest(a, b), pick_element('{],)}'))
$$;

CREATE TABLE generator (type text PRIMARY KEY, expression text NOT NULL, edges text[] NOT NULL);
INSERT INTO generator VALUES
  ('bool', 'random() < 0.5', '{}'),
  ('int2', 'pick_number(-32768, 32767)', '{-32768,32767,0}'),
  ('int4', 'generate_decimal(9, 0)', '{-2147483648,2147483647,-1}'),
  ('int8', 'generate_decimal(18, 0)', '{-9223372036854775808,9223372036854775807}'),
  ('float4', 'generate_float(30)', '{NaN,Infinity,-Infinity,-0,1e-45,3.4028235e38}'),
  ('float8', 'generate_float(290)', '{NaN,Infinity,-Infinity,-0,5e-324,1.7976931348623157e308}'),
  ('numeric', 'generate_decimal(60, 60)', '{NaN,Infinity,-Infinity,0.000}'),
  ('numeric(4,0)', 'generate_decimal(4, 0)', '{NaN,127,128,-128,-129,9999}'),
  ('numeric(12,2)', 'generate_decimal(10, 2)', '{NaN,0,-0.01,9999999999.99}'),
  ('numeric(38,10)', 'generate_decimal(28, 10)', '{NaN,-9999999999999999999999999999.9999999999}'),
  ('numeric(100,40)', 'generate_decimal(60, 40)', '{NaN,0,-1e-40}'),
  ('numeric(5,-3)', 'generate_decimal(7, 0)', '{NaN,0,-99999000}'),
  ('numeric(3,6)', 'pick_number(-999, 999) / 1e6', '{NaN,0}'),
  ('money', 'generate_decimal(16, 2)', '{-92233720368547758.08,92233720368547758.07,-0.01}'),
  ('bytea', $$'\x' || generate_hex(2 * pick_int(20))$$, '{""}'),
  ('text', 'generate_text()', '{"","NULL","\\N","\\."}'),
  ('varchar(12)', 'generate_text()', '{""," "}'),
  ('char(12)', 'generate_text()', '{""}'),
  ('name', 'generate_text()', '{""}'),
  ('"char"', $$generate_string('aZ0 ,"\{', 1)$$, '{""}'),
  ('refcursor', 'generate_text()', '{}'),
  ('uuid', 'generate_hex(32)', '{00000000-0000-0000-0000-000000000000}'),
  ('date', 'generate_date(2000000000)', '{infinity,-infinity,"4714-11-24 BC","0001-12-31 BC",0001-01-01,5874897-12-31}'),
  ('time', 'generate_time()', '{00:00,24:00,23:59:59.999999}'),
  ('timetz', $$generate_time() || pick_element('{+00,-08,+05:45,+15:59:59}')$$, '{24:00-15:59}'),
  ('timestamp', 'generate_timestamp()', '{infinity,-infinity,"4714-11-24 BC","1969-12-31 23:59:59.999999",294276-12-31}'),
  ('timestamp(0)', 'generate_timestamp()', '{epoch}'),
  ('timestamptz', $$generate_timestamp() AT TIME ZONE 'Asia/Kathmandu'$$, '{infinity,-infinity,"4714-11-24 BC",294276-12-31}'),
  ('interval', $$format('%s mon %s day %s sec', generate_decimal(5, 0), generate_decimal(5, 0), generate_decimal(9, 6))$$, '{0,"-1 us"}'),
  ('json', $$format('{ "a" : %s,"a":[%s] }', to_json(generate_text()), generate_decimal(30, 30))$$, '{"null",1e999}'),
  ('jsonb', 'jsonb_build_object(generate_text(), jsonb_build_array(generate_text(), generate_decimal(30, 30), NULL))', '{"null","{}"}'),
  ('jsonpath', $$format('$.%s[%s] ? (@ > %s)', to_json(generate_text()), pick_int(9), generate_decimal(3, 3))$$, '{$}'),
  ('xml', 'xmlelement(NAME a, xmlattributes(generate_word() AS b), generate_word())', '{"",plain}'),
  ('bit(9)', $$generate_string('01', 9)$$, '{}'),
  ('varbit', $$generate_string('01', pick_int(70))$$, '{""}'),
  ('inet', $$(inet '0.0.0.0' + pick_number(0, 4294967295)::int8)$$, '{::1,::ffff:1.2.3.4/100,10.1.2.3/8}'),
  ('cidr', $$network((generate_hex(4) || ':' || generate_hex(4) || '::/' || pick_int(128))::inet)$$, '{0.0.0.0/0}'),
  ('macaddr', 'generate_hex(12)', '{}'),
  ('macaddr8', 'generate_hex(16)', '{}'),
  ('point', 'generate_points(1)', '{"(NaN,Infinity)"}'),
  ('line', $$format('{%s,1,%s}', generate_decimal(4, 6), generate_decimal(4, 6))$$, '{}'),
  ('lseg', 'generate_points(2)', '{}'),
  ('box', 'generate_points(2)', '{}'),
  ('path', $$format(pick_element('{[%s],(%s)}'), generate_points(1 + pick_int(3)))$$, '{}'),
  ('polygon', 'generate_points(3)', '{}'),
  ('circle', $$format('<%s,%s>', generate_points(1), abs(generate_decimal(4, 6)))$$, '{}'),
  ('tsvector', $$to_tsvector('simple', generate_word() || ' ' || generate_word())$$, '{""}'),
  ('tsquery', $$generate_word() || pick_element('{&,|,<->,&!}') || generate_word()$$, '{a:*AB}'),
  ('int4range', 'generate_range(generate_decimal(9, 0), generate_decimal(9, 0))', '{empty,"(,)"}'),
  ('int8range', 'generate_range(generate_decimal(18, 0), generate_decimal(18, 0))', '{empty,"(,0)"}'),
  ('numrange', 'generate_range(generate_decimal(9, 9), generate_decimal(9, 9))', '{empty,"[0,)"}'),
  ('daterange', 'generate_range(generate_date(9000000), generate_date(9000000))', '{empty,"[-infinity,infinity]"}'),
  ('tsrange', 'generate_range(generate_timestamp(), generate_timestamp())', '{empty}'),
  ('tstzrange', 'generate_range(generate_timestamp(), generate_timestamp())', '{empty}'),
  ('int4multirange', $$'{' || generate_range(pick_int(99), pick_int(99)) || ',' || generate_range(pick_int(99), pick_int(99)) || '}'$$, '{"{}"}'),
  ('int8multirange', $$'{' || generate_range(generate_decimal(18, 0), generate_decimal(18, 0)) || '}'$$, '{"{}"}'),
  ('nummultirange', $$'{' || generate_range(generate_decimal(9, 9), generate_decimal(9, 9)) || '}'$$, '{"{}"}'),
  ('datemultirange', $$'{' || generate_range(generate_date(9000000), generate_date(9000000)) || '}'$$, '{"{}"}'),
  ('tsmultirange', $$'{' || generate_range(generate_timestamp(), generate_timestamp()) || '}'$$, '{"{}"}'),
  ('tstzmultirange', $$'{' || generate_range(generate_timestamp(), generate_timestamp()) || '}'$$, '{"{}"}'),
  ('oid', 'pick_number(0, 4294967295)', '{0,4294967295}'),
  ('xid', 'pick_number(0, 4294967295)', '{}'),
  ('xid8', 'pick_number(0, 1e19)', '{}'),
  ('cid', 'pick_number(0, 4294967295)', '{}'),
  ('tid', $$format('(%s,%s)', pick_number(0, 4294967295), pick_int(65535))$$, '{}'),
  ('pg_lsn', $$generate_hex(8) || '/' || generate_hex(8)$$, '{0/0}'),
  ('pg_snapshot', $$format('%s:900:%s', 1 + pick_int(99), 200 + pick_int(99))$$, '{1:1:}'),
  ('txid_snapshot', $$format('%s:900:%s', 1 + pick_int(99), 200 + pick_int(99))$$, '{1:1:}'),
  ('aclitem', $$format('=%s/%s', generate_string('arwd', 2), current_user)$$, '{}'),
  ('regclass', $$pick_element('{pg_class,pg_type}')$$, '{}'),
  ('regcollation', $$pick_element(ARRAY['"C"', '"POSIX"'])$$, '{}'),
  ('regconfig', $$pick_element('{simple,english}')$$, '{}'),
  ('regdictionary', $$pick_element('{simple,english_stem}')$$, '{}'),
  ('regnamespace', $$pick_element('{public,pg_catalog}')$$, '{}'),
  ('regoper', $$pick_element('{||/,|/}')$$, '{}'),
  ('regoperator', $$pick_element(ARRAY['+(int4,int4)', '=(text,text)'])$$, '{}'),
  ('regproc', $$pick_element('{now,pi}')$$, '{}'),
  ('regprocedure', $$pick_element(ARRAY['abs(int4)', 'left(text,int4)'])$$, '{}'),
  ('regrole', 'current_user', '{}'),
  ('regtype', $$pick_element('{int4,timestamptz,_text}')$$, '{}');

-- One table for each generator, with the type, an array of it, a domain over each, and an array of the domain.
-- `insert_rows(first, last)` adds those ids to every table.
DO $$
DECLARE
  r record;
  inserts text := '';
BEGIN
  CREATE PUBLICATION pub;
  FOR r IN SELECT *, rtrim(regexp_replace(replace(type, '"char"', 'byte'), '\W+', '_', 'g'), '_') AS name
           FROM generator ORDER BY type LOOP
    EXECUTE format($sql$
      CREATE DOMAIN one_%1$s AS %2$s;
      CREATE DOMAIN many_%1$s AS %2$s[];
      CREATE TABLE of_%1$s (id int PRIMARY KEY, plain %2$s, list %2$s[], one one_%1$s, many many_%1$s, ones one_%1$s[]);
      ALTER PUBLICATION pub ADD TABLE of_%1$s;
      CREATE FUNCTION generate_one_%1$s() RETURNS %2$s LANGUAGE sql AS %3$L;
      CREATE FUNCTION generate_many_%1$s() RETURNS %2$s[] LANGUAGE sql AS $body$
        SELECT CASE pick_int(9)
          WHEN 0 THEN NULL
          WHEN 1 THEN ARRAY[[generate_one_%1$s()], [generate_one_%1$s()]]
          WHEN 2 THEN array_fill(generate_one_%1$s(), '{2}', '{-1}')
          ELSE ARRAY(SELECT generate_one_%1$s() FROM generate_series(1, pick_int(3))) END
      $body$
    $sql$, r.name, r.type, format(
      'SELECT CASE WHEN random() < 0.25 THEN pick_element(%L) ELSE (%s)::text END::%s', r.edges || NULL::text, r.expression, r.type
    ));
    inserts := inserts || format(
      'INSERT INTO of_%1$s SELECT g, generate_one_%1$s(), generate_many_%1$s(), generate_one_%1$s(), generate_many_%1$s(), generate_many_%1$s()
       FROM generate_series($1, $2) g;', r.name
    );
  END LOOP;
  EXECUTE format('CREATE PROCEDURE insert_rows(int, int) LANGUAGE sql AS %L', inserts);
END $$;
