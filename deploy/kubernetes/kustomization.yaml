# Two gateways behind a router, and a namespace for their boxes. See docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - boxes.yaml
  - gateway.yaml
  - router.yaml
configMapGenerator:
  - name: towline
    namespace: towline
    files: [config.json]
  - name: router
    namespace: towline
    files: [listen.pl, nginx.conf]
images:
  # Build deploy/Dockerfile, push it, and name it here.
  - name: towline
    newName: registry.example.com/towline
    newTag: latest
