# Every process reports the same queue figures, so those are joined with max() and workers' own with sum().
# `job`, and `namespace` on Kubernetes, keep applications apart.
groups:
  - name: jobs
    rules:
      - alert: JobsQueueLagging
        expr: |
          max by (job, namespace, queue) (jobs_queue_lag_seconds) > 60
            unless max by (job, namespace, queue) (jobs_queue_paused) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Jobs in {{ $labels.queue }} wait {{ $value | humanizeDuration }} to start."
          description: "Add workers, or run `jobsctl doctor` to see why the queue is not moving."

      - alert: JobsDeadLetters
        expr: max by (job, namespace, queue) (jobs_queue_dead) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.queue }} has {{ $value }} dead letters."
          description: "Read them with `jobsctl dead list`. The alert ends once they are replayed or discarded."

      - alert: JobsErrorRateHigh
        expr: |
          sum by (job, namespace, queue, actor) (rate(jobs_outcomes_total{outcome=~"retried|dead"}[5m]))
            / sum by (job, namespace, queue, actor) (rate(jobs_outcomes_total{outcome!="deferred"}[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the attempts of {{ $labels.actor }} fail."
          description: "The workers' logs have each error."

      - alert: JobsWorkersSaturated
        expr: |
          sum by (job, namespace) (avg_over_time(jobs_worker_busy_threads[1m]))
            / sum by (job, namespace) (avg_over_time(jobs_worker_threads[1m])) > 0.9
            and sum by (job, namespace) (jobs_queue_ready) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the worker threads are busy, and jobs are waiting."
          description: "Add workers or threads, or raise the autoscaler's --max."

      - alert: JobsNoConsumers
        expr: |
          max by (job, namespace, queue) (jobs_queue_ready) > 0
            and max by (job, namespace, queue) (jobs_queue_consumers) == 0
            unless max by (job, namespace, queue) (jobs_queue_paused) == 1
            unless max by (job, namespace, queue) (jobs_queue_running) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.queue }} has {{ $value }} jobs and no worker."
          description: "Start a worker that serves this queue, or read the autoscaler's log."

      - alert: JobsOutboxBacklog
        expr: |
          max by (job, namespace) (jobs_outbox_backlog) > 0
            and max by (job, namespace) (jobs_outbox_oldest_age_seconds) > 60
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} outbox rows are unpublished, the oldest for over a minute."
          description: "The relay's log says whether RabbitMQ is unreachable or refuses them."

      - alert: JobsRunsStopped
        expr: max by (job, namespace, workflow) (jobs_runs_open{state="stopped"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.workflow }} has {{ $value }} runs stopped by code that does not fit."
          description: "`jobsctl workflows --state stopped` says why. They go on once the code fits."

      - alert: JobsCompensationFailed
        expr: max by (job, namespace, workflow) (jobs_runs_open{state="compensation_failed"}) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.workflow }} has {{ $value }} runs with a failed compensation."
          description: "Find them with `jobsctl workflows --state compensation_failed`, and retry or cancel each."

      # The alerts above fall silent when their figures cannot be read. These two cover that.
      - alert: JobsBackendDown
        expr: max by (job, namespace, backend) (jobs_backend_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No process can reach {{ $labels.backend }}."
          description: "Run `jobsctl doctor`."

      - alert: JobsMetricsMissing
        expr: |
          count by (job, namespace) (max_over_time(jobs_backend_up[1h]))
            unless count by (job, namespace) (jobs_backend_up)
            or count by (job, namespace) (max_over_time(jobs_outbox_backlog[1h]))
            unless count by (job, namespace) (jobs_outbox_backlog)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The queue metrics or the outbox metrics have stopped."
          description: "Check that the relay runs, and a worker, the autoscaler or `jobsctl metrics`."
