groups:
  - name: foe
    rules:
      - alert: ServerDown
        expr: up == 0
        for: 2m
        annotations:
          summary: "{{ $labels.instance }} does not answer, or refuses the key"

      - alert: ExpertOut
        expr: foe_breakers_open >= foe_expert_replicas
        for: 2m
        annotations:
          summary: "Every replica of {{ $labels.expert }} is out, so answers do without it"

      - alert: RouteDown
        expr: foe_route_up == 0
        for: 2m
        annotations:
          summary: "The route {{ $labels.model }} cannot be loaded; the console says why"

      - alert: RequestsFailing
        expr: >-
          sum(rate(foe_requests_total{route=~"/v1/.*", status=~"5.."}[5m]))
          / sum(rate(foe_requests_total{route=~"/v1/.*"}[5m])) > 0.01
        for: 5m
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests get no answer"

      - alert: WorkerFull
        expr: rate(foe_worker_refusals_total[5m]) > 0
        for: 10m
        annotations:
          summary: "{{ $labels.instance }} turns away calls for {{ $labels.expert }}; add a replica"

      - alert: BundleRefused
        # A counter that appears with the value 1 has not increased.
        expr: >-
          increase(foe_bundle_reloads_total{outcome="refused"}[15m]) > 0
          or (foe_bundle_reloads_total{outcome="refused"}
          unless foe_bundle_reloads_total{outcome="refused"} offset 15m)
        annotations:
          summary: The new bundle was refused and the old one serves on; the log says why

      - alert: ConfigRefused
        expr: >-
          increase(foe_config_reloads_total{outcome="refused"}[15m]) > 0
          or (foe_config_reloads_total{outcome="refused"}
          unless foe_config_reloads_total{outcome="refused"} offset 15m)
        annotations:
          summary: The new config was refused and the old one serves on; the log says why

      - alert: AlarmRaised
        # Every process on a store reports the same alarms.
        expr: max by (model, kind, subject) (foe_alarm) == 1
        annotations:
          summary: "Audits have raised an alarm: {{ $labels.kind }} {{ $labels.subject }}"

      - alert: StoreDown
        expr: foe_store_up == 0
        for: 1m
        annotations:
          summary: "{{ $labels.instance }} cannot write to its store, and refuses requests under a limit"

      - alert: RecordsLost
        expr: increase(foe_store_lost[15m]) > 0
        annotations:
          summary: "{{ $labels.instance }} has dropped records, since too many wait for its store"
