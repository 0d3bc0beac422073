# Tells Kustomize where a ScaledJob names the ConfigMap, whose name changes with its content.
nameReference:
  - kind: ConfigMap
    fieldSpecs:
      - kind: ScaledJob
        path: spec/jobTargetRef/template/spec/containers/envFrom/configMapRef/name
