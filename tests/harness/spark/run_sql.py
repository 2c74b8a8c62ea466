"""Reads one SQL statement from each line of stdin, as a JSON string, and prints its rows as a list of JSON texts."""

import json
import sys

from pyspark.sql import SparkSession

LOSSLESS_JSON = """to_json(struct(*), map(
    'ignoreNullFields', 'false', 'timeZone', 'UTC',
    'timestampFormat', 'yyyy-MM-dd HH:mm:ss.SSSSSSXXX', 'timestampNTZFormat', 'yyyy-MM-dd HH:mm:ss.SSSSSS'))"""

spark = SparkSession.builder.getOrCreate()
for line in sys.stdin:
    result = spark.sql(json.loads(line))
    print(json.dumps([text for (text,) in result.selectExpr(LOSSLESS_JSON).collect()] if result.columns else []))
    sys.stdout.flush()
# This releases the metastore before the process exits, which the JVM may outlive.
spark.stop()
