"""What the sandbox simulates: a cloud, its Nodes and volumes, kubelets and PostgreSQL."""
