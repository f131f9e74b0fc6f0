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
  - name: an agent is missing if its series vanish, and not if its node's address changes
    interval: 1m
    input_series:
      - {series: 'nearside_build_info{pool="a",node="gone",instance="10.0.0.11"}', values: 1x3}
      - {series: 'nearside_build_info{pool="b",node="twin",instance="10.0.0.11"}', values: 1x30}
      - {series: 'nearside_build_info{pool="b",node="moved",instance="10.0.0.12"}', values: 1x3}
      - {series: 'nearside_build_info{pool="b",node="moved",instance="10.0.0.13"}', values: _x4 1x26}
      - {series: 'nearside_build_info{instance="plain-1"}', values: 1x3}
      - {series: 'nearside_build_info{instance="plain-2"}', values: 1x30}
    promql_expr_test:
      - expr: count by (node, instance) (ALERTS{alertname="NearsideAgentMissing",alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - {labels: '{node="gone",instance="10.0.0.11"}', value: 1}
          - {labels: '{instance="plain-1"}', value: 1}
  - name: an idle pool, a node without a pool and a table without a limit raise no alert
    interval: 1m
    input_series:
      - {series: 'nearside_pool_connections_total{pool="idle",destination="outside"}', values: 0+1x30}
      - {series: 'nearside_pool_connections_total{destination="outside"}', values: 0+600x30}
      - {series: 'nearside_map_entries{instance="n1",map="flows"}', values: 95x30}
      - {series: 'nearside_map_capacity{instance="n1",map="flows"}', values: 0x30}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 25m, exp_samples: []}
