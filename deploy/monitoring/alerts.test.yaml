rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'nearside_map_entries{instance="n1",map="flows"}', values: 95x20}
      - {series: 'nearside_map_capacity{instance="n1",map="flows"}', values: 100x20}
      - {series: 'nearside_map_entries{instance="n1",map="affinity"}', values: 100x20}
      - {series: 'nearside_map_capacity{instance="n1",map="affinity"}', values: 100x20}
      - {series: 'nearside_drops_total{instance="n1",cause="source_range"}', values: 0+9x20}
      - {series: 'nearside_drops_total{instance="n1",cause="table_full"}', values: 0+9x20}
    alert_rule_test:
      - alertname: NearsideMapNearlyFull
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, map: flows}
            exp_annotations: {summary: flows on n1 is 95% full, description: Raise --max-flows.}
      - alertname: NearsideDroppingPackets
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, cause: table_full}
            exp_annotations:
              summary: "n1 drops Service packets: table_full"
              description: "`nearside trace` shows whose they are."
