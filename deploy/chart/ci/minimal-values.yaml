pipelines:
  - name: clinic
    secrets: {postgres: clinic-database}
    config: |
      [postgres]
      url = "postgres://pgsluice@db/clinic"
      password_file = "/run/secrets/postgres/password"

      [kafka]
      brokers = "kafka:9092"

      [publication]
      name = "pub"
