# Prometheus alerts for tsvllm. The thresholds suit interactive chat; change them to suit yours.
groups:
  - name: tsvllm
    rules:
      - alert: TsvllmDown
        expr: up{job="tsvllm"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer, or refuses the scraper's key."

      # A model on demand has no replica while nobody wants it, so that alone is no fault.
      - alert: TsvllmModelUnavailable
        expr: tsvllm_frontend_waiting > 0 and tsvllm_ready_replicas == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Requests wait for {{ $labels.model }}, and no replica of it is ready."

      - alert: TsvllmServerErrors
        expr: >
          sum by (instance, model_name) (rate(tsvllm_requests_total{status=~"5.."}[5m]))
          / sum by (instance, model_name) (rate(tsvllm_requests_total[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.model_name }} fail."

      - alert: TsvllmEngineKeepsDying
        expr: sum by (instance, model_name) (increase(tsvllm_engine_rebuilds_total[30m])) > 2
        labels: {severity: warning}
        annotations:
          summary: "The engine of {{ $labels.model_name }} keeps dying. `tsvllm status` has the cause."

      - alert: TsvllmWorkerDied
        expr: increase(tsvllm_worker_deaths_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A worker of {{ $labels.instance }} died. The machine may be out of memory."

      - alert: TsvllmOverloaded
        expr: sum by (instance, model_name) (rate(tsvllm_refusals_total{reason="max_in_flight"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} has been refusing requests past max_in_flight."

      # Batches wait on purpose, and vLLM counts their lines too. Raise this if you run many.
      - alert: TsvllmSlowFirstToken
        expr: >
          histogram_quantile(0.95,
            sum by (instance, model_name, le) (rate(vllm:time_to_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One request in twenty waits {{ $value | humanizeDuration }} for {{ $labels.model_name }}."
