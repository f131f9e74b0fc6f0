# docs/monitoring.md describes these alerts, and the labels `pool` and `node` that they use.
groups:
  - name: nearside
    rules:
      - alert: NearsideUnhealthy
        expr: nearside_healthy == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ or $labels.node $labels.instance }} does not serve, or cannot change its maps"
          description: "`nearside status` and the agent's log give the cause."
      - alert: NearsideDataOld
        expr: nearside_data_age_seconds > 900
        labels: {severity: warning}
        annotations:
          summary: "{{ or $labels.node $labels.instance }} has not heard from the API server for {{ $value | humanizeDuration }}"
          description: It goes on serving what it knew then.
      - alert: NearsideMapNearlyFull
        # A capacity of 0 means that conntrack has no limit.
        expr: nearside_map_entries{map!="affinity"} / (nearside_map_capacity > 0) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.map }} on {{ or $labels.node $labels.instance }} is {{ $value | humanizePercentage }} full"
          description: "Raise --max-{{ $labels.map }}."
      - alert: NearsideDroppingPackets
        # The other causes are what a Service's policy asks for, or stray packets.
        expr: rate(nearside_drops_total{cause!~"source_range|no_local_backend|invalid"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ or $labels.node $labels.instance }} drops Service packets: {{ $labels.cause }}"
          description: "`nearside trace` shows whose they are."
      - alert: NearsideRefusingClients
        expr: rate(nearside_refusals_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ or $labels.node $labels.instance }} refuses clients: {{ $labels.cause }}"
          description: "`nearside trace` names the Service, and `nearside explain` says why."
      - alert: NearsideBackendsOut
        expr: nearside_ejected_backends > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} backends that the cluster calls ready fail from {{ or $labels.node $labels.instance }}"
          description: "`nearside status` lists them."
      - alert: NearsideConntrackFilling
        expr: nearside_map_entries{map="flows"} / (nearside_map_capacity > 0) > 0.75
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "conntrack on {{ or $labels.node $labels.instance }} is {{ $value | humanizePercentage }} full"
          description: A full table drops new connections of every kind. Look for a flood, or raise --max-flows.
      - alert: NearsideAgentMissing
        # `up` would vanish with the agent's pod. The last line lets a node change its address.
        expr: >-
          group by (pool, node, instance) (last_over_time(nearside_build_info[1d]))
          unless on (node, instance) nearside_build_info
          unless on (node) nearside_build_info{node!=""}
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "the agent on {{ or $labels.node $labels.instance }} has stopped reporting"
          description: The agent, its node or the site's link is down. `nearside status` on a peer tells which.
      - alert: NearsidePeerDead
        # All of a pool's agents see the same dead node, so the pool gets one alert.
        # An agent that starts after the node has died has never heard it, so a rise in `unheard`
        # counts too.
        expr: >-
          max by (pool) (
            sum by (pool, node, instance) (nearside_peers{state=~"dead|unheard"})
            - min by (pool, node, instance) (min_over_time(nearside_peers{state="unheard"}[1d]))
          ) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} nodes of pool {{ or $labels.pool \"(unnamed)\" }} do not answer their peers"
          description: "`nearside status` on another node of the pool names them."
      - alert: NearsideAddressUnheld
        expr: max by (pool) (nearside_unheld_addresses) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "no node holds {{ $value }} addresses of pool {{ or $labels.pool \"(unnamed)\" }}"
          description: Clients cannot reach the Services there. `nearside status` lists the addresses, and names any other device that has one.
      - alert: NearsideTrafficLeavingPool
        # The second condition ignores a pool that is idle but for a few calls to the cloud.
        expr: >-
          sum by (pool) (rate(nearside_pool_connections_total{pool!="",destination="outside"}[5m]))
          / sum by (pool) (rate(nearside_pool_connections_total{destination!="unknown"}[5m])) > 0.25
          and sum by (pool) (rate(nearside_pool_connections_total{destination="outside"}[5m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the connections in pool {{ $labels.pool }} leave it"
          description: They will fail with the site's link. The dashboard or `nearside services` shows whose they are, and `nearside explain` says why.
