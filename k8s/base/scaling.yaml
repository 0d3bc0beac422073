# A worker for each queued or running job. They are counted in PostgreSQL, because Redis holds
# only wake-ups and knows nothing of a job that runs. The migration makes the scaler's role.
# KEDA only adds workers, and each ends by itself once it is idle. Without `gradual`, a change to
# this file would delete the running ones.
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: scaler
spec:
  secretTargetRef: [{parameter: connection, name: histopick, key: HISTOPICK_SCALER_URL}]
---
apiVersion: keda.sh/v1alpha1
kind: ScaledJob
metadata:
  name: worker-cpu
spec:
  jobTargetRef: {}
  maxReplicaCount: 4
  pollingInterval: 15
  successfulJobsHistoryLimit: 3
  failedJobsHistoryLimit: 10
  rollout: {strategy: gradual}
  triggers:
    - type: postgresql
      authenticationRef: {name: scaler}
      metadata:
        query: SELECT count(*) FROM jobs WHERE pool = 'cpu' AND state IN ('queued', 'running')
        targetQueryValue: "1"
---
apiVersion: keda.sh/v1alpha1
kind: ScaledJob
metadata:
  name: worker-gpu
spec:
  jobTargetRef: {}
  maxReplicaCount: 4
  pollingInterval: 15
  successfulJobsHistoryLimit: 3
  failedJobsHistoryLimit: 10
  rollout: {strategy: gradual}
  triggers:
    - type: postgresql
      authenticationRef: {name: scaler}
      metadata:
        query: SELECT count(*) FROM jobs WHERE pool = 'gpu' AND state IN ('queued', 'running')
        targetQueryValue: "1"
---
apiVersion: keda.sh/v1alpha1
kind: ScaledJob
metadata:
  name: worker-train
spec:
  jobTargetRef: {}
  maxReplicaCount: 1
  pollingInterval: 15
  successfulJobsHistoryLimit: 3
  failedJobsHistoryLimit: 10
  rollout: {strategy: gradual}
  triggers:
    - type: postgresql
      authenticationRef: {name: scaler}
      metadata:
        query: SELECT count(*) FROM jobs WHERE pool = 'train' AND state IN ('queued', 'running')
        targetQueryValue: "1"
