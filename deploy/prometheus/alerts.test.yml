# Unit tests for alerts.yml. Run them with: promtool test rules alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 5m

tests:
  - name: no alert fires during a healthy hour, and every alert fires after its condition starts
    interval: 5m
    input_series:
      - {series: 'up{job="toponode"}', values: 1x12 0x12}
      - {series: toponode_healthy, values: 1x12 0x12}
      - {series: 'toponode_condition{condition="audit_broken"}', values: 0x12 1x12}
      - {series: 'toponode_condition{condition="certificate"}', values: 0x12 1x12}
      - {series: toponode_disk_free_bytes, values: 9000000000x12 1000000000x12}
      - {series: 'toponode_jobs{state="held"}', values: 9x25}
      - {series: 'toponode_jobs{state="failed"}', values: 0x12 1x12}
      - {series: 'toponode_jobs_wait_seconds{state="held"}', values: 90000x25}
      - {series: 'toponode_jobs_wait_seconds{state="queued"}', values: 2x12 1000x12}
      - {series: 'toponode_destination_up{destination="pacs"}', values: 1x10 0 1 0x12}
      - {series: 'toponode_deliveries{destination="pacs",state="failed"}', values: 0x12 1x12}
      - {series: 'toponode_deliveries{destination="pacs",state="withheld"}', values: 4x12 4+1x12}
      - {series: 'toponode_deliveries_wait_seconds{destination="pacs",state="pending"}', values: 2x12 4000x12}
      - {series: 'toponode_results_total{verdict="no_polyp_found"}', values: 0+3x25}
      - {series: 'toponode_results_total{verdict="not_assessed"}', values: 0x12 0+9x12}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 1h
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 2h
        exp_samples:
          - {labels: '{alertname="ToponodeDown"}', value: 1}
          - {labels: '{alertname="ToponodeFailing"}', value: 1}
          - {labels: '{alertname="ToponodeNeedsAttention"}', value: 2}
          - {labels: '{alertname="ToponodeDiskLow"}', value: 1}
          - {labels: '{alertname="ToponodeJobsWait"}', value: 1}
          - {labels: '{alertname="ToponodeJobsFailed"}', value: 1}
          - {labels: '{alertname="ToponodeDestinationDown"}', value: 1}
          - {labels: '{alertname="ToponodeReportsWait"}', value: 1}
          - {labels: '{alertname="ToponodeReportsFailed"}', value: 1}
          - {labels: '{alertname="ToponodeReportsWithheld"}', value: 1}
          - {labels: '{alertname="ToponodeOftenNotAssessed"}', value: 1}

  - name: ToponodeDown fires if the scrape job has no target
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="ToponodeDown"}', value: 1}
