# An example: vLLM, with the bridge as a sidecar. Name your own model and images.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 2
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 150
      initContainers:
        # It starts before the engine and stops after it, so it misses no event. It has no
        # readiness probe, because the engine can serve without it.
        - name: bridge
          restartPolicy: Always
          image: warmroute:0.2.0
          args:
            - bridge
            - --source=tcp://127.0.0.1:5557
            - --replay=tcp://127.0.0.1:5657
            - --host=$(POD_IP)
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: WARMROUTE_BRIDGE_TOKEN
              valueFrom: {secretKeyRef: {name: warmroute-bridge, key: token}}
          ports:
            - {name: feed, containerPort: 5600}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.32.0
          command: [vllm, serve, org/name]
          args:
            - --host=$(POD_IP)  # by default it listens on IPv4 only
            - --port=8000
            - --enable-prefix-caching
            - --enable-prompt-tokens-details
            - --kv-events-config
            - '{"enable_kv_cache_events":true,"publisher":"zmq","endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5657"}'
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /health, port: http}
            failureThreshold: 180
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
          lifecycle:
            preStop:
              # The router drains the pod at once, and moves its streams after a quarter of this.
              # What cannot move gets all of it.
              sleep: {seconds: 120}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: shm, emptyDir: {medium: Memory}}
---
# The engine asks for no key, and its ZeroMQ ports tell every prompt's tokens.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: vllm
spec:
  podSelector:
    matchLabels: {app: vllm}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: warmroute}
      ports:
        - {port: 8000}
        - {port: 5600}
