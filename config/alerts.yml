# Prometheus alert rules for kvd. List this file under rule_files, and name the scrape job "kvd".
groups:
  - name: kvd
    rules:
      - alert: KvdDown
        expr: up{job="kvd"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "kvd on {{ $labels.instance }} does not answer"
          description: "Its engines recompute all KV. See `systemctl status kvd`."

      - alert: KvdUnhealthy
        expr: kvd_healthy == 0 and kvd_draining == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Part of kvd on {{ $labels.instance }} is stuck"
          description: "`kvd health` names the part. Restart kvd."

      - alert: KvdRestarting
        expr: changes(process_start_time_seconds{job="kvd"}[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "kvd on {{ $labels.instance }} keeps restarting"
          description: "Each restart fails the transfers under way. See `journalctl -u kvd`."

      - alert: KvdActorCrashed
        expr: increase(kvd_actor_crashes_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "kvd's {{ $labels.actor }} actor on {{ $labels.instance }} crashed"
          description: "It was restarted. The log has the traceback."

      - alert: KvdTransfersFailing
        expr: rate(kvd_transfer_failed_total[5m]) / rate(kvd_transfer_submitted_total[5m]) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.operation }}s fail on {{ $labels.instance }}"
          description: "The log's `request failed` lines give the causes. Aborts count too, and are not logged."

      - alert: KvdTransfersSlow
        expr: histogram_quantile(0.99, rate(kvd_transfer_duration_seconds_bucket{operation=~"pull|load"}[5m])) > 2.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One {{ $labels.operation }} in a hundred takes over 2.5 s on {{ $labels.instance }}"
          description: "Requests wait this long for their first token. Look at the movers' queue, the network and the disk."

      - alert: KvdOffersFillCaches
        expr: kvd_cache_busy_blocks{state="offered"} / ignoring (state) kvd_cache_blocks > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Offers and saves hold {{ $value | humanizePercentage }} of the caches on {{ $labels.instance }}"
          description: "Prefill will stall. The decode engines are behind, or cannot reach this node."

      - alert: KvdLoopLagging
        expr: histogram_quantile(0.99, rate(kvd_loop_lag_seconds_bucket[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "kvd's loop on {{ $labels.instance }} runs over 100 ms late"
          description: "It lacks processor time. `kvd profile` shows what it is doing."

      - alert: KvdStoreDroppingBlocks
        expr: rate(kvd_store_dropped_blocks_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.tier }} tier on {{ $labels.instance }} keeps dropping saves"
          description: "The tier is too small or too slow, or the machine is out of memory or disk."

      - alert: KvdDirectoryDown
        expr: kvd_directory_down == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot use the cluster's directory"
          description: "The node serves only what it holds itself. `kvd status` names the cause."
      - alert: KvdStoreDamaged
        expr: increase(kvd_store_damaged_blocks_total[30m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Blocks in the {{ $labels.tier }} tier on {{ $labels.instance }} are damaged"
          description: "They were dropped, not served. Check the disk."
