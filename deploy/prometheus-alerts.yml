# Alert rules for a scrape job named "warmroute". docs/operations.md describes the metrics.
groups:
  - name: warmroute-serving
    rules:
      - alert: WarmrouteDown
        expr: up{job="warmroute"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."
          description: See `systemctl status warmroute`, and check the job's admin token.
      # A pod that is gone leaves service discovery, so nothing is left whose `up` could be 0.
      - alert: WarmrouteAbsent
        expr: absent(up{job="warmroute"})
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Prometheus finds no router to scrape.
          description: See `kubectl get pods -l app=warmroute`, and check the job's service discovery.
      - alert: WarmrouteNoWorkerAvailable
        expr: warmroute_workers_available == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no worker that can take a request."
          description: "`warmroute status` gives each worker's last error."
      - alert: WarmrouteRequestsFailing
        expr: >-
          sum by (instance, model) (rate(warmroute_requests_total{status=~"5.."}[5m]))
          / sum by (instance, model) (rate(warmroute_requests_total[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests for {{ $labels.model }} get a 5xx."
          description: Search the log for "request failed".
      - alert: WarmrouteResponsesBreaking
        expr: >-
          sum by (instance) (rate(warmroute_broken_responses_total[5m]))
          / sum by (instance) (rate(warmroute_requests_total[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of responses break after their first byte."
          description: Engines die or stall mid-stream. "request failed" in the log names them.
      - alert: WarmrouteRequestsRefused
        expr: >-
          sum by (instance, model) (rate(warmroute_requests_total{status="429"}[5m]))
          / sum by (instance, model) (rate(warmroute_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests for {{ $labels.model }} get a 429."
          description: The queue is full, or a client is over its limits. Add workers or raise them.
      - alert: WarmrouteFirstTokensSlow
        expr: >-
          histogram_quantile(0.95, sum by (instance, model, le)
          (rate(warmroute_time_to_first_token_seconds_bucket[5m]))) > 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "One in twenty streams of {{ $labels.model }} waits over 10 s for a token."
          description: >-
            `warmroute status` gives the cause, if it is known. Set this threshold to your own target.
      - alert: WarmrouteClientsGivingUp
        expr: >-
          sum by (instance, model) (rate(warmroute_requests_total{status="499"}[5m]))
          / sum by (instance, model) (rate(warmroute_requests_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of clients of {{ $labels.model }} leave unanswered."
          description: "`warmroute status` gives the cause, if it is known."
      # Each replica judges the whole fleet, so their figures must not be added up.
      - alert: WarmrouteTooFewWorkers
        expr: >-
          avg by (model) (avg_over_time(warmroute_workers_needed[10m])) > 0.5
          unless sum by (model) (max_over_time(warmroute_held_requests[10m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The workers of {{ $labels.model }} have more work than they can do."
          description: Add about {{ $value | printf "%.0f" }} more, or send less.
      - alert: WarmrouteWorkersUnhealthy
        expr: warmroute_workers{status=~"unhealthy|pending"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} workers are {{ $labels.status }}."
          description: "`warmroute status` names them, with their last errors."

  - name: warmroute-cache
    rules:
      - alert: WarmrouteCachesTooSmall
        expr: >-    # a passing hold is no fault
          avg_over_time(warmroute_workers_needed[10m]) > 0.5
          and max_over_time(warmroute_held_requests[10m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Cold prompts for {{ $labels.model }} keep waiting for room in the caches."
          description: >-
            About {{ $value | printf "%.0f" }} more workers would end the waiting. `warmroute status`
            lists who is held. A larger queue_size or max_concurrent_requests does not help.
      - alert: WarmroutePromptHeadChanging
        expr: rate(warmroute_changing_head_requests_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A line at the head of some prompts is new in every request, so they miss the cache.
          description: The dashboard, and "the head of a prompt keeps changing" in the log, have the remedy.
      - alert: WarmrouteWorkersDegraded
        expr: warmroute_degraded_workers > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The caches of {{ $value }} workers are only guessed: {{ $labels.cause }}."
          description: "`warmroute status` gives the remedy, and `warmroute check` missing flags."
      - alert: WarmrouteFeedLagging
        expr: warmroute_kv_event_max_lag_seconds > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "KV events arrive {{ $value | humanizeDuration }} late."
          description: A bridge or the router is short of CPU, or an engine's clock is wrong.
      - alert: WarmrouteEventsMalformed
        expr: rate(warmroute_kv_event_malformed_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: KV events are being skipped as malformed.
          description: "`warmroute status --json` has the count for each worker's feed."
      - alert: WarmrouteIndexOverBudget
        expr: rate(warmroute_index_shed_blocks_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The index of {{ $labels.model }} drops blocks to stay within its budget."
          description: Raise index_memory_mb.
      - alert: WarmrouteSharedCacheFailing
        expr: >-
          sum by (instance) (rate(warmroute_shared_cache_lookups_total{result="failed"}[5m])) > 0.1
          * sum by (instance) (rate(warmroute_shared_cache_lookups_total{result!="skipped"}[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over a tenth of the lookups in a shared KV store fail, so it earns little credit.
          description: Search the log for "routing without the shared cache".

  - name: warmroute-daemon
    rules:
      - alert: WarmrouteReloadFailed
        expr: warmroute_reload_failed == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused a reload, and keeps its old keys and settings."
          description: "`warmroute status` gives the reason. Mend the file, and reload again."
      - alert: WarmrouteUpgradeFailed
        expr: warmroute_upgrade_failed == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} failed to upgrade, and still runs the old release."
          description: "`warmroute status` and the log give the reason."
      # Subscribers and the cluster actor restart for each try to connect, and have their own rules.
      - alert: WarmrouteActorCrashing
        expr: >-
          sum by (instance, kind) (increase(warmroute_actor_restarts_total{
          kind!~"subscriber|cluster", reason!~"operator|drill"}[15m])) > 2
        labels: {severity: warning}
        annotations:
          summary: "A {{ $labels.kind }} keeps crashing."
          description: The dashboard, and "actor crashed" in the log, have the traceback.
      - alert: WarmrouteActorNotAnswering
        expr: warmroute_actor_answering == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.actor }} does not answer."
          description: Check the router's CPU, then restart the actor from the dashboard.
      - alert: WarmroutePluginFailing
        expr: rate(warmroute_plugin_failures_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The plugin {{ $labels.plugin }} fails."
          description: Search the log for "plugin failed".
      - alert: WarmrouteDiscoveryFailing
        expr: warmroute_discovery_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.source }} is failing, so its list of workers is stale."
          description: Run warmroute status for the cause.
      - alert: WarmrouteStateFileUnwritten
        expr: warmroute_state_file_unwritten == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The state file cannot be written, so a restart would lose ids and draining.
          description: Check the disk and state_dir.
      - alert: WarmrouteStateFileDamaged
        expr: warmroute_state_file_damaged == 1
        labels: {severity: warning}
        annotations:
          summary: The state file was unusable, so workers added through the API are missing.
          description: The log says where it was set aside. Add those workers again.

  - name: warmroute-cluster
    rules:
      - alert: WarmrouteClusterStoreDown
        expr: avg_over_time(warmroute_cluster_store_up[5m]) < 0.8    # a minute in five, flapping too
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The cluster's store fails, so this replica routes alone.
          description: The dashboard and `GET /cluster` name the cause.
      - alert: WarmrouteReplicasMismatched
        expr: warmroute_cluster_replicas{state=~"key_mismatch|version_mismatch"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Replicas ignore each other: {{ $labels.state }}."
          description: Give every replica the same release, and the same file as shared_key_path.
