apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: histopick
labels:
  - pairs: {app.kubernetes.io/part-of: histopick}
    includeTemplates: true

resources:
  - namespace.yaml
  - migrate.yaml
  - registry.yaml
  - selection.yaml
  - dashboard.yaml
  - ingress.yaml
  - workers.yaml
  - scaling.yaml
  - disruption.yaml
  - network.yaml
  - backup.yaml

# Settings that are no secret. A change gives the map a new name, and so restarts the pods.
configMapGenerator:
  - name: histopick
    literals:
      - HISTOPICK_S3_BUCKET=histopick
      - HISTOPICK_DEFAULT_POOL=gpu

# What several pods have in common, given to each workload that has its label.
patches:
  - path: traits/restricted.yaml
    target: {labelSelector: histopick/restricted}
  - path: traits/stores.yaml
    target: {labelSelector: histopick/stores}
  - path: traits/api.yaml
    target: {labelSelector: histopick/api}
  - path: traits/worker.yaml
    target: {labelSelector: histopick/worker}
  - path: traits/gpu.yaml
    target: {labelSelector: histopick/gpu}

replacements:
  - source: {kind: Job, name: worker-cpu, fieldPath: spec}
    targets: [{select: {kind: ScaledJob, name: worker-cpu}, fieldPaths: [spec.jobTargetRef]}]
  - source: {kind: Job, name: worker-gpu, fieldPath: spec}
    targets: [{select: {kind: ScaledJob, name: worker-gpu}, fieldPaths: [spec.jobTargetRef]}]
  - source: {kind: Job, name: worker-train, fieldPath: spec}
    targets: [{select: {kind: ScaledJob, name: worker-train}, fieldPaths: [spec.jobTargetRef]}]

configurations: [references.yaml]
