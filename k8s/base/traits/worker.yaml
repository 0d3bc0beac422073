# Workers. On SIGTERM one hands its job back, in at most a request's time.
apiVersion: batch/v1
kind: Job  # the target, and not this, says what is patched
metadata: {name: worker}
spec:
  backoffLimit: 0  # KEDA starts another if there is still work
  template:
    metadata:
      annotations: {cluster-autoscaler.kubernetes.io/safe-to-evict: "false"}
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 60
      containers:
        - name: histopick
          env:
            - {name: HISTOPICK_PULSE_FILE, value: /tmp/pulse}
            - {name: HISTOPICK_CACHE_BYTES, value: "50000000000"}
          resources:
            requests: {ephemeral-storage: 80Gi}
          startupProbe:
            exec: {command: [test, -e, /tmp/pulse]}
            periodSeconds: 2
            failureThreshold: 90
            timeoutSeconds: 10
          livenessProbe:
            exec: {command: [sh, -c, find /tmp/pulse -mmin -5 | grep -q .]}
            periodSeconds: 30
            timeoutSeconds: 10
          volumeMounts:
            - {name: cache, mountPath: /data}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: cache, emptyDir: {sizeLimit: 80Gi}}  # the cache, and a job's scratch files
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
