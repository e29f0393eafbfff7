# The router. docs/deployment.md says which secrets to create first.
apiVersion: v1
kind: ConfigMap
metadata:
  name: warmroute
data:
  warmroute.toml: |
    host = "*"  # every address, IPv4 or IPv6
    admin_host = "*"
    api_key = "${API_KEY}"
    admin_token = "${ADMIN_TOKEN}"
    admin_read_token = "${ADMIN_READ_TOKEN}"
    state_dir = "/var/lib/warmroute"
    log_format = "json"
    shutdown_delay_secs = 10
    shutdown_grace_period_secs = 180

    [[discovery]]
    kubernetes = { selector = "app=vllm", port = 8000 }
    kv_events = "ws://{host}:5600"
    kv_events_token = "${BRIDGE_TOKEN}"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: warmroute
spec:
  replicas: 1  # for more, add [cluster] to the configuration
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: warmroute}
  template:
    metadata:
      labels: {app: warmroute}
    spec:
      serviceAccountName: warmroute
      enableServiceLinks: false
      terminationGracePeriodSeconds: 200  # above the delay and the grace period together
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: router
          image: warmroute:0.2.0
          args: [serve, --config, /etc/warmroute/warmroute.toml]
          env:
            - name: API_KEY
              valueFrom: {secretKeyRef: {name: warmroute, key: api-key}}
            - name: ADMIN_TOKEN
              valueFrom: {secretKeyRef: {name: warmroute, key: admin-token}}
            - name: ADMIN_READ_TOKEN
              valueFrom: {secretKeyRef: {name: warmroute-read, key: token}}
            - name: BRIDGE_TOKEN
              valueFrom: {secretKeyRef: {name: warmroute-bridge, key: token}}
          ports:
            - {name: gateway, containerPort: 30000}
            - {name: admin, containerPort: 30001}
          startupProbe:
            httpGet: {path: /health, port: gateway}
            periodSeconds: 2
            failureThreshold: 45
          livenessProbe:
            httpGet: {path: /health, port: gateway}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readiness, port: gateway}
            periodSeconds: 2
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 4Gi}  # above index_memory_mb, move_memory_mb and max_total_payload_size together
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/warmroute, readOnly: true}
            - {name: state, mountPath: /var/lib/warmroute}
            - {name: cache, mountPath: /var/cache/warmroute}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: warmroute}}
        - {name: state, emptyDir: {}}
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: warmroute
spec:
  selector: {app: warmroute}
  ports:
    - {name: gateway, port: 30000, targetPort: gateway}
---
# Names every router, ready or not, since an unready one is the one to look at.
apiVersion: v1
kind: Service
metadata:
  name: warmroute-admin
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: warmroute}
  ports:
    - {name: admin, port: 30001, targetPort: admin}
