# Prometheus alert rules for a scrape job named "toponode". See docs/deploy.md.
groups:
  - name: toponode
    rules:
      - alert: ToponodeDown
        expr: up{job="toponode"} == 0 or absent(up{job="toponode"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Prometheus cannot scrape the Toponode console. Run `toponode status`, and check the node's log.

      - alert: ToponodeFailing
        expr: toponode_healthy == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The node is failing, so new topograms get no result. Run `toponode status` for the cause and the remedy.

      - alert: ToponodeNeedsAttention
        expr: toponode_condition == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Health condition {{ $labels.condition }} is active. Run `toponode status` for the cause and the remedy."

      - alert: ToponodeDiskLow
        expr: toponode_disk_free_bytes < 2e9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Less than 2 GB is free on the disk that holds data_dir. Free disk space, or lower retention.days in toponode.toml.

      - alert: ToponodeJobsWait
        expr: toponode_jobs_wait_seconds{state="queued"} > 900
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A job has been queued for more than 15 minutes. Unless a backfill is running, check the node's log for worker errors.

      - alert: ToponodeJobsFailed
        expr: toponode_jobs{state="failed"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: At least one job has failed. Run `toponode queue list --state failed` for the reasons.

      - alert: ToponodeDestinationDown
        expr: toponode_destination_up == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Destination {{ $labels.destination }} does not respond. Run `toponode doctor` to test the connection."

      - alert: ToponodeReportsWait
        expr: toponode_deliveries_wait_seconds{state="pending"} > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A report to destination {{ $labels.destination }} has been pending for more than an hour. Run `toponode queue list --delivery pending` for the reason."

      - alert: ToponodeReportsFailed
        expr: toponode_deliveries{state="failed"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "At least one delivery to destination {{ $labels.destination }} has failed. Run `toponode queue list --delivery failed` for the reasons."

      - alert: ToponodeReportsWithheld
        expr: delta(toponode_deliveries{state="withheld"}[1h]) > 0
        labels: {severity: info}
        annotations:
          summary: "Reports were withheld from destination {{ $labels.destination }} in the last hour. Run `toponode queue list --delivery withheld` for the reasons."

      - alert: ToponodeOftenNotAssessed
        expr: |
          sum without (verdict) (increase(toponode_results_total{verdict="not_assessed"}[7d]))
            / (sum without (verdict) (increase(toponode_results_total[7d])) >= 20) > 0.2
        for: 15m
        labels: {severity: info}
        annotations:
          summary: More than 20% of the topograms in the last 7 days were not assessed. Run `toponode drift` to check for a change in the images.
