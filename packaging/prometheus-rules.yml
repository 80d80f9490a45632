# Alert rules for ds4ctl. List this file under `rule_files`, and name the scrape job ds4ctl.
groups:
  - name: ds4ctl
    rules:
      - alert: Ds4ctlUnreachable
        expr: up{job="ds4ctl"} == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "ds4ctl on {{ $labels.instance }} does not answer"
          description: The server may still be running, but nothing looks after it.

      - alert: Ds4ServerFailed
        expr: ds4ctl_server_state{state="failed"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The server on {{ $labels.instance }} cannot start"
          description: Run `ds4ctl status` there for the cause.

      # Long enough for a model to load. A server that the operator stopped is left out.
      - alert: Ds4ServerUnhealthy
        expr: ds4ctl_healthy == 0 unless ignoring (state) ds4ctl_server_state{state="stopped"} == 1
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "The server on {{ $labels.instance }} has not served for 15 minutes"
          description: /health gives the reason.

      - alert: Ds4ServerRestarting
        expr: increase(ds4ctl_server_restarts_total[1h]) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "The server on {{ $labels.instance }} keeps crashing or hanging"
          description: Run `ds4ctl events` there for each reason.

      - alert: Ds4ctlWarning
        expr: ds4ctl_warning == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.subject }} on {{ $labels.instance }}"
          description: Run `ds4ctl status` there for the cause and the remedy.

      - alert: Ds4CacheOverBudget
        expr: ds4ctl_cache_bytes > ds4ctl_cache_budget_bytes
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The cache on {{ $labels.instance }} stays over its budget"
          description: Run `ds4ctl cache stats` there.

      # A model fills most of RAM by design, so low memory alone says little.
      - alert: Ds4HostSwapping
        expr: delta(ds4ctl_host_swap_used_bytes[30m]) > 2 * 1024 ^ 3
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Swap on {{ $labels.instance }} grew by over 2 GiB in 30 minutes"
          description: Lower server.ctx, or stop other programs.
