"""Access to Kubernetes, shared by the controllers."""
