# A standing cluster with a worker on each of two GPUs. It needs the Dask operator. Set the image, then:
#   kubectl apply -f deploy/daskcluster.yaml
#   kubectl port-forward service/distrag-scheduler 8786    # then Client("tcp://127.0.0.1:8786")

# A Dask scheduler runs anyone's code, so only the cluster's own pods and the operator get in.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: distrag
spec:
  podSelector:
    matchLabels: {dask.org/cluster-name: distrag}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {dask.org/cluster-name: distrag}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: dask-operator}
          podSelector:
            matchLabels: {app.kubernetes.io/name: dask-kubernetes-operator}
---
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: distrag
spec:
  worker:
    replicas: 2
    spec:
      automountServiceAccountToken: false
      securityContext: &not-root
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: worker
          image: &image distrag:0.1.0  # yours, built from deploy/Dockerfile
          # The operator finds the pod of a worker that it retires by this name.
          args: [python, -m, dask_cuda.cli, --name, $(DASK_WORKER_NAME), --nthreads, "1", --memory-limit, 32GiB]
          env:
            - name: DASK_DISTRAG__READ_THREADS
              valueFrom:
                resourceFieldRef: {resource: limits.cpu}
          resources:
            limits: {nvidia.com/gpu: "1", cpu: "8", memory: 32Gi}
          securityContext: &no-privileges
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
  scheduler:
    spec:
      automountServiceAccountToken: false
      securityContext: *not-root
      containers:
        - name: scheduler
          image: *image
          args: [python, -m, distributed.cli.dask_scheduler, --host, 0.0.0.0]
          ports:
            - {name: tcp-comm, containerPort: 8786}
            - {name: http-dashboard, containerPort: 8787}
          readinessProbe:
            httpGet: {port: http-dashboard, path: /health}
          resources:
            requests: {cpu: "1", memory: 2Gi}
          securityContext: *no-privileges
    service:
      type: ClusterIP
      selector: {dask.org/cluster-name: distrag, dask.org/component: scheduler}
      ports:
        - {name: tcp-comm, port: 8786, targetPort: tcp-comm}
        - {name: http-dashboard, port: 8787, targetPort: http-dashboard}
