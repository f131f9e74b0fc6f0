groups:
  - name: nearside
    rules:
      - alert: NearsideUnhealthy
        expr: nearside_healthy == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not serve, or cannot change its maps"
          description: "`nearside status` and the agent's log give the cause."
      - alert: NearsideDataOld
        expr: nearside_data_age_seconds > 900
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has not heard from the API server for {{ $value | humanizeDuration }}"
          description: It goes on serving what it knew then.
      - alert: NearsideMapNearlyFull
        expr: nearside_map_entries{map!="affinity"} / nearside_map_capacity > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.map }} on {{ $labels.instance }} is {{ $value | humanizePercentage }} full"
          description: "Raise --max-{{ $labels.map }}."
      - alert: NearsideDroppingPackets
        # The other causes are what a Service's policy asks for, or stray packets.
        expr: rate(nearside_drops_total{cause!~"source_range|no_local_backend|invalid"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} drops Service packets: {{ $labels.cause }}"
          description: "`nearside trace` shows whose they are."
      - alert: NearsideRefusingClients
        expr: rate(nearside_refusals_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses clients: {{ $labels.cause }}"
          description: "`nearside trace` names the Service, and `nearside explain` says why."
      - alert: NearsideBackendsOut
        expr: nearside_ejected_backends > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} backends that the cluster calls ready fail from {{ $labels.instance }}"
          description: "`nearside status` lists them."
