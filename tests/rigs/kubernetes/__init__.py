"""One real Kubernetes node, in namespaces of its own, so that it leaves nothing behind."""
