-- The types of extensions that are not part of PostgreSQL, and the arrays of those that are.
CREATE EXTENSION citext;
CREATE EXTENSION hstore;
CREATE EXTENSION isn;
CREATE EXTENSION ltree;
CREATE EXTENSION postgis;
CREATE EXTENSION vector;

CREATE SCHEMA types;
CREATE TABLE types.extensions (
    id int PRIMARY KEY, shape geometry, place geography, shapes geometry[], dense vector(3), half halfvec(2),
    sparse sparsevec(5), book isbn, folded citext[], pairs hstore[], branches ltree[]
);
INSERT INTO types.extensions VALUES
    (1, 'SRID=3857;LINESTRING(0 0, 1 2)', 'POINT(13.4 52.5)', ARRAY['POINT(1 2)'::geometry, 'POINT(3 4)'],
     '[1,0.1,-3]', '[0.5,2]', '{1:1.5,4:2}/5', '978-0-393-04002-9', '{A,b}', ARRAY['a=>1'::hstore], '{a.b,c}');
INSERT INTO types.extensions (id) VALUES (2);

CREATE PUBLICATION dbz_publication FOR ALL TABLES;
