# The Jobs that KEDA starts. They are not applied themselves: the kustomization gives them their
# traits, and copies them into scaling.yaml.
apiVersion: batch/v1
kind: Job
metadata:
  name: worker-cpu
  labels: {histopick/restricted: "true", histopick/stores: "true", histopick/worker: "true"}
  annotations: {config.kubernetes.io/local-config: "true"}
spec:
  template:
    metadata:
      labels: {app: worker-cpu}
    spec:
      containers:
        - name: histopick
          image: histopick-worker-cpu
          args: [worker, --idle, "300", --pool, cpu]
          env:
            # torch would otherwise start a thread for every core of the node.
            - name: OMP_NUM_THREADS
              valueFrom: {resourceFieldRef: {resource: requests.cpu}}
          resources:
            requests: {cpu: 2, memory: 4Gi}
            limits: {memory: 16Gi}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: worker-gpu
  labels: {histopick/restricted: "true", histopick/stores: "true", histopick/worker: "true", histopick/gpu: "true"}
  annotations: {config.kubernetes.io/local-config: "true"}
spec:
  template:
    metadata:
      labels: {app: worker-gpu}
    spec:
      containers:
        - name: histopick
          image: histopick-worker
          args: [worker, --idle, "300", --pool, gpu]
          resources:
            requests: {cpu: 4, memory: 16Gi}
            limits: {memory: 48Gi}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: worker-train
  labels: {histopick/restricted: "true", histopick/stores: "true", histopick/worker: "true", histopick/gpu: "true"}
  annotations: {config.kubernetes.io/local-config: "true"}
spec:
  template:
    metadata:
      labels: {app: worker-train}
    spec:
      containers:
        - name: histopick
          image: histopick-worker
          args: [worker, --idle, "300", --pool, train]
          resources:
            requests: {cpu: 12, memory: 32Gi}
            limits: {memory: 64Gi}
