# One GPU, one model, and a team's keys. docs/production.md says how to apply it.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tsvllm
spec:
  replicas: 1
  # A rolling update would wait for ever for a second GPU, and for the state's volume.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: tsvllm}
  template:
    metadata:
      labels: {app: tsvllm}
    spec:
      # The preStop pause, limits.drain_timeout_s (30) and 15 s to end the engine.
      terminationGracePeriodSeconds: 55
      # A Service named tsvllm would otherwise set variables that start with TSVLLM_.
      enableServiceLinks: false
      containers:
        - name: tsvllm
          image: registry.example.com/tsvllm:latest  # built from the Dockerfile
          args: [Qwen/Qwen3-8B, --keys, /keys/keys.yaml, --state-dir, /state]
          env:
            - name: HF_HOME
              value: /cache
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: hugging-face, key: token, optional: true}
          ports:
            - {name: http, containerPort: 8080}
          resources:
            requests: {cpu: 4, memory: 32Gi}
            # Memory has no limit on purpose. Past one, Kubernetes kills every process of the
            # container, so no request could be carried on by a new engine.
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            # The whole Secret, since Kubernetes never updates a file that is mounted by subPath.
            - {name: keys, mountPath: /keys, readOnly: true}
            - {name: state, mountPath: /state}
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
          # The pod joins the Service once its model has loaded. This allows 30 minutes for that.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 900
          # /health fails while an engine is rebuilt. The only pod must stay in the Service then,
          # so that new requests can wait in it. With several pods, ask /health for readiness.
          readinessProbe:
            httpGet: {path: /live, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /live, port: http}
            timeoutSeconds: 5
          lifecycle:
            # SIGTERM makes the server refuse new requests, so let the Service drop the pod first.
            preStop:
              exec:
                command: [sleep, "10"]
      volumes:
        - name: keys
          secret: {secretName: tsvllm-keys}
        - name: state
          persistentVolumeClaim: {claimName: tsvllm-state}
        - name: cache
          emptyDir: {}  # a persistent volume saves a download at each start
        # vLLM's processes talk through shared memory, and a container's default is 64 MB.
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
---
# Usage, budgets and batches outlast the pod here. SQLite needs a disk, and not NFS.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: tsvllm-state
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: tsvllm
spec:
  selector: {app: tsvllm}
  ports:
    - {name: http, port: 80, targetPort: http}
