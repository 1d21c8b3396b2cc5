# Where clients connect: ws://towline.towline:8765. Put an Ingress or a LoadBalancer, with TLS,
# in front of it.
apiVersion: v1
kind: Service
metadata:
  name: towline
  namespace: towline
spec:
  selector: {app.kubernetes.io/name: towline-router}
  ports:
    - {name: http, port: 8765}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: router
  namespace: towline
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: towline-router}
  template:
    metadata:
      labels: {app.kubernetes.io/name: towline-router}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # A router that is stopping carries its open sockets for this long.
      terminationGracePeriodSeconds: 90
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: nginx
          image: nginx:stable
          command: [perl, /etc/router/listen.pl, "8765"]
          args: [nginx, -e, stderr, -c, /etc/router/nginx.conf]
          ports:
            - {name: http, containerPort: 8765}
          readinessProbe:
            tcpSocket: {port: http}
            periodSeconds: 2
          resources:
            requests: {cpu: 50m, memory: 64Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/router}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: router}
        - name: tmp
          emptyDir: {}
