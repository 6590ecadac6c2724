# One GPU, one model, and a team's keys. docs/production.md says how to apply it.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tsvllm
spec:
  replicas: 1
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
          args: [Qwen/Qwen3-8B, --keys, /keys/keys.yaml]
          env:
            - name: HF_HOME
              value: /cache
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: hugging-face, key: token, optional: true}
          ports:
            - {name: http, containerPort: 8080}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            # The whole Secret, since Kubernetes never updates a file that is mounted by subPath.
            - {name: keys, mountPath: /keys, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
          startupProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 2
            failureThreshold: 300
          # Not /health, which fails while an engine is rebuilt and open requests wait for it.
          livenessProbe:
            httpGet: {path: /live, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
          lifecycle:
            # SIGTERM makes the server refuse new requests, so let the Service drop the pod first.
            preStop:
              exec:
                command: [sleep, "10"]
      volumes:
        - name: keys
          secret: {secretName: tsvllm-keys}
        - name: cache
          emptyDir: {}  # a persistent volume saves a download at each start
        # vLLM's processes talk through shared memory, and a container's default is 64 MB.
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: tsvllm
spec:
  selector: {app: tsvllm}
  ports:
    - {name: http, port: 80, targetPort: http}
