# Managed PostgreSQL, Redis and S3. Copy secret.env.example to make the Secret.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: histopick
resources:
  - ../../base
  - network.yaml

images:
  - {name: histopick-api, newName: registry.example.org/histopick-api, newTag: 0.3.0}
  - {name: histopick-worker, newName: registry.example.org/histopick-worker, newTag: 0.3.0}
  - {name: histopick-worker-cpu, newName: registry.example.org/histopick-worker-cpu, newTag: 0.3.0}

configMapGenerator:
  - name: histopick
    behavior: merge
    literals:
      - HISTOPICK_S3_ENDPOINT=https://s3.example.org
      - HISTOPICK_S3_BUCKET=histopick
      - HISTOPICK_BLOB_CAPACITY_BYTES=1000000000000  # the quota, or the size of the backups' volume

replicas:
  - {name: registry, count: 3}
  - {name: selection, count: 2}
  - {name: dashboard, count: 2}

patches:
  - target: {kind: Ingress}
    patch: |
      - {op: replace, path: /spec/rules/0/host, value: histopick.example.org}
      - {op: replace, path: /spec/tls/0/hosts/0, value: histopick.example.org}
  # Each worker holds two database connections: see the sizing in docs/operations.md.
  - target: {kind: ScaledJob, name: worker-(cpu|gpu)}
    patch: |
      - {op: replace, path: /spec/maxReplicaCount, value: 32}
  - target: {kind: ScaledJob, name: worker-train}
    patch: |
      - {op: replace, path: /spec/maxReplicaCount, value: 8}
  - target: {labelSelector: histopick/api}
    patch: |
      - op: add
        path: /spec/template/spec/topologySpreadConstraints
        value:
          - maxSkew: 1
            topologyKey: kubernetes.io/hostname
            whenUnsatisfiable: ScheduleAnyway
            labelSelector: {matchLabels: {histopick/serves: http}}
            matchLabelKeys: [app]
