apiVersion: v1
kind: Namespace
metadata:
  name: towline
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: towline
  namespace: towline
---
# A StatefulSet only for its names: the router finds the replica towline-1 at towline-1.replicas.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: towline
  namespace: towline
spec:
  replicas: 2
  serviceName: replicas
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: towline}
  template:
    metadata:
      labels: {app.kubernetes.io/name: towline}
    spec:
      serviceAccountName: towline
      enableServiceLinks: false
      # server.drain_timeout, and time to delete the boxes.
      terminationGracePeriodSeconds: 90
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: gateway
          image: towline
          args: [serve, --host=0.0.0.0, --config=/etc/towline/config.json]
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          # TOWLINE_TOKEN, and the keys of any APIs.
          envFrom:
            - secretRef: {name: towline}
          ports:
            - {name: http, containerPort: 8765}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 2
          # Patient, because a restart ends every session.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/towline}
            - {name: home, mountPath: /home/towline}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: towline}
        - name: home
          emptyDir: {}
        - name: tmp
          emptyDir: {}
---
# Any replica that is ready.
apiVersion: v1
kind: Service
metadata:
  name: any-replica
  namespace: towline
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: towline}
  ports:
    - {name: http, port: 8765}
---
# Each replica by name. One that is draining is not ready, but still has sessions.
apiVersion: v1
kind: Service
metadata:
  name: replicas
  namespace: towline
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: towline}
  ports:
    - {name: http, port: 8765}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: towline
  namespace: towline
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: towline}
