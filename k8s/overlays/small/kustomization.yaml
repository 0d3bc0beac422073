# One cluster that runs its own stores, each as a single pod.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: histopick
resources:
  - ../../base
  - postgres.yaml
  - redis.yaml
  - minio.yaml
  - network.yaml

images:
  - {name: histopick-api, newName: registry.example.org/histopick-api, newTag: 0.3.0}
  - {name: histopick-worker, newName: registry.example.org/histopick-worker, newTag: 0.3.0}
  - {name: histopick-worker-cpu, newName: registry.example.org/histopick-worker-cpu, newTag: 0.3.0}
  # MinIO's own image is withdrawn. This is its maintained fork.
  - name: minio
    newName: pgsty/silo
    newTag: RELEASE.2026-11-12T00-00-00Z
    digest: sha256:c20d112390b9a9ce8c11b8af95ad35bcaa62f4759663c09c936cd8d2b511f329

configMapGenerator:
  - name: histopick
    behavior: merge
    literals:
      - HISTOPICK_S3_ENDPOINT=http://minio:9000
      - HISTOPICK_BLOB_CAPACITY_BYTES=500000000000  # of MinIO's volume

patches:
  - path: store.yaml
    target: {labelSelector: histopick/store}
  - target: {kind: Ingress}
    patch: |
      - {op: replace, path: /spec/rules/0/host, value: histopick.example.org}
      - {op: replace, path: /spec/tls/0/hosts/0, value: histopick.example.org}
