# What you already have. The sidecar needs only the label and a service account of the agent's own.
apiVersion: v1
kind: Namespace
metadata:
  name: agents
  labels: {pod-security.kubernetes.io/enforce: restricted}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: my-agent
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: my-agent
  labels: {mcp-sidecar/inject: "true"}
spec:
  replicas: 2
  selector:
    matchLabels: {app: my-agent}
  template:
    metadata:
      labels: {app: my-agent}
    spec:
      serviceAccountName: my-agent
      containers:
        - name: agent
          image: registry.example.com/my-agent:1
          env:
            - {name: MCP_SIDECAR_URL, value: "http://127.0.0.1:8080"}
          ports:
            - {name: web, containerPort: 3000}
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
---
apiVersion: v1
kind: Service
metadata:
  name: my-agent
spec:
  selector: {app: my-agent}
  ports:
    - {name: http, port: 80, targetPort: 3000}
