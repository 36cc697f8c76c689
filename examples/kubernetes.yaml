# See docs/guide/fleet.md. It needs the Dockerfile's image, a volume claim `models`, and a secret:
#
#     kubectl create secret generic latens --from-literal LATENS_API_KEY=... --from-literal LATENS_KV_POOL=redis://...
apiVersion: apps/v1
kind: Deployment
metadata:
  name: latens
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # a new pod needs an old one's GPUs
  selector:
    matchLabels: {app: latens}
  template:
    metadata:
      labels: {app: latens}
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 330 # preStop, --shutdown-timeout and the pool's last saves
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: latens
          image: latens
          args:
            - serve
            - deepseek-ai/DeepSeek-V3.2
            - --tensor-parallel-size=8
            - --host=0.0.0.0
            - --shutdown-timeout=300
          envFrom:
            - secretRef: {name: latens}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {nvidia.com/gpu: 8}
          startupProbe: # an hour to download and load
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
          lifecycle:
            preStop: # routers drop the pod before SIGTERM makes it refuse new requests
              exec: {command: [sleep, "5"]}
          volumeMounts:
            - {name: models, mountPath: /cache}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: models}
        - name: shared-memory # for MPI and NCCL
          emptyDir: {medium: Memory}
---
apiVersion: v1
kind: Service
metadata:
  name: latens
spec:
  selector: {app: latens}
  ports:
    - {name: http, port: 8000, targetPort: http}
