apiVersion: v2
name: pgsluice
description: Streams PostgreSQL publications into Kafka as Avro, exactly once
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
keywords: [postgresql, kafka, cdc]
